#pragma once

#include <optional>
#include <set>
#include <string>

#include "tensorkeep/core/text.h"
#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// Options by name, as the command line, Python's keywords and a JSON file all give them. Null counts as absent, and
/// text as the number that it spells.
class Settings {
 public:
  explicit Settings(Value map) : map_(std::move(map)) {}

  const Value& take(const std::string& name) {
    taken_.insert(name);
    return map_[name];
  }

  /// Leaves `out` alone if the setting is absent. Throws Error if it is of another kind, or below `least`.
  template <class T>
  void read(const std::string& name, T& out, double least = 0) {
    const Value& given = take(name);
    if (given.is_null()) return;
    if constexpr (std::is_same_v<T, std::string>) {
      out = with_context(name, [&] { return given.str(); });
    } else if constexpr (std::is_same_v<T, bool>) {
      out = given.truthy();
    } else {
      out = static_cast<T>(number(name, given, least, std::is_integral_v<T>));
    }
  }

  template <class T>
  void read(const std::string& name, std::optional<T>& out, double least = 0) {
    if (!map_[name].is_null()) read(name, out.emplace(), least);
  }

  /// Throws Error for a setting that nobody has read.
  void finish() const;

 private:
  static double number(const std::string& name, const Value& given, double least, bool whole);

  Value map_;
  std::set<std::string> taken_;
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
