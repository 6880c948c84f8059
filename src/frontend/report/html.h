#pragma once

#include <string>
#include <string_view>
#include <vector>

// The pieces of the report's page. It has no script, and loads nothing.

namespace tensorkeep::html {

/// Makes any bytes plain text, inside an element or a quoted attribute.
std::string escaped(std::string_view raw);

std::string page(std::string_view title, std::string_view body, int refresh_seconds);

struct Point {
  double x;
  double y;
  /// A CSS class for its marker: "kept", "best", "damaged" or "gone".
  std::string_view mark;
  std::string tip;
};

/// A line through the finite points, with a dashed one through `second` if there is one.
std::string chart(std::string_view title, std::string_view x_label, const std::vector<Point>& points,
                  const std::vector<Point>& second = {});

}  // namespace tensorkeep::html
