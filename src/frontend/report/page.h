#pragma once

#include <string>

namespace tensorkeep {

/// What a page says. A live page replaces each part, in the browser, when it changes.
struct PageContent {
  std::string title;
  /// HTML, for above and below the charts.
  std::string above;
  std::string below;
  std::string charts_json;

  bool operator==(const PageContent&) const = default;
};

struct PageAge {
  /// Unix seconds.
  double written = 0;
  /// For a live page: if it is not written again within so many seconds, its writer has stopped. Else 0.
  double good_for = 0;
  /// How often a live page looks for its next version.
  int refresh_seconds = 0;
  /// Why the content could not be brought up to date.
  std::string failure;
};

/// The whole file. It loads nothing but, if it is live, itself; and no script can run in it but its own.
std::string whole_page(const PageContent& content, const PageAge& age);

}  // namespace tensorkeep
