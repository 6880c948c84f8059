#include "tensorkeep/frontend/settings.h"

#include <cmath>

#include "containers/json.h"

namespace tensorkeep {

double Settings::number(const std::string& name, double least, double most, bool whole) const {
  const Value& given = map_[name];
  const std::optional<double> value = given.is_number() ? given.number() : parse_double(given.str_or(""));
  if (!value || !(*value >= least && *value <= most) || (whole && *value != std::floor(*value))) {
    fail("--{} takes a {}number{}, not {}", replace_all(name, "_", "-"), whole ? "whole " : "",
         least > INT32_MIN ? text(" of at least {}", least) : "", to_json(given));
  }
  return *value;
}

std::vector<std::string> Settings::all(const std::string& name) const {
  const Value& given = take(name);
  std::vector<std::string> values;
  for (const Value& one : given.is_null() || given.is_sequence() ? given.items() : std::vector{given})
    values.push_back(one.is_number() ? text("{}", one.number()) : with_context(name, [&] { return one.str(); }));
  return values;
}

std::vector<std::string> Settings::names(const std::string& name) const {
  std::vector<std::string> names;
  for (const std::string& list : all(name)) {
    for (const std::string_view one : split(list, ',')) {
      if (!trim(one).empty()) names.emplace_back(trim(one));
    }
  }
  return names;
}

void Settings::finish() const {
  for (const auto& [name, value] : map_.entries()) {
    if (value.is_null() || taken_.contains(name.str())) continue;
    const auto near = closest(name.str(), {taken_.begin(), taken_.end()});
    fail("the setting {} cannot be honoured{}", quote(name.str()),
         near ? text("\n  hint: did you mean {}?", quote(*near)) : "");
  }
}

}  // namespace tensorkeep
