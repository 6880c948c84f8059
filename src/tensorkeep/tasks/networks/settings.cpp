#include "tensorkeep/tasks/networks/settings.h"

#include <cmath>

#include "tensorkeep/containers/json.h"

namespace tensorkeep {

double Settings::number(const std::string& name, const Value& given, double least, bool whole) {
  const std::optional<double> value = given.is_number() ? given.number() : parse_double(given.str_or(""));
  if (!value || !(*value >= least && *value <= INT32_MAX) || (whole && *value != std::floor(*value))) {
    fail("--{} takes a {}number{}, not {}", replace_all(name, "_", "-"), whole ? "whole " : "",
         least > INT32_MIN ? text(" of at least {}", least) : "", to_json(given));
  }
  return *value;
}

void Settings::finish() const {
  for (const auto& [name, value] : map_.entries()) {
    if (!value.is_null() && !taken_.contains(name.str())) fail("the setting {} cannot be honoured", quote(name.str()));
  }
}

}  // namespace tensorkeep
