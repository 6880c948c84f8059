#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tensorkeep/core/text.h"
#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// Options by name, as the command line, Python's keywords and a JSON file all give them: "--lm-weight" is
/// "lm_weight". Null counts as absent, and text as the number that it spells.
class Settings {
 public:
  Settings(Value map) : map_(std::move(map)) {}

  const Value& take(const std::string& name) const {
    taken_.insert(name);
    return map_[name];
  }

  /// Leaves `out` alone if the setting is absent. Throws Error if it is of another kind, or below `least`.
  template <class T>
  void read(const std::string& name, T& out, double least = 0) const {
    const Value& given = take(name);
    if (given.is_null()) return;
    if constexpr (std::is_same_v<T, std::string>) {
      out = with_context(name, [&] { return given.str(); });
    } else if constexpr (std::is_same_v<T, bool>) {
      out = given.truthy();
    } else {
      const double most = std::min(static_cast<double>(std::numeric_limits<T>::max()), 0x1p53);
      out = static_cast<T>(number(name, least, most, std::is_integral_v<T>));
    }
  }

  template <class T>
  void read(const std::string& name, std::optional<T>& out, double least = 0) const {
    if (!take(name).is_null()) read(name, out.emplace(), least);
  }

  /// Each value of a setting that may be repeated.
  std::vector<std::string> all(const std::string& name) const;
  /// all(), split at commas.
  std::vector<std::string> names(const std::string& name) const;

  /// Throws Error for a setting that nobody has read.
  void finish() const;

 private:
  double number(const std::string& name, double least, double most, bool whole) const;

  Value map_;
  mutable std::set<std::string> taken_;
};

/// `Options::read()` of a map that may hold nothing else.
template <class Options>
Options options_from(const Value& map) {
  Settings settings(map);
  Options options;
  options.read(settings);
  settings.finish();
  return options;
}

}  // namespace tensorkeep
