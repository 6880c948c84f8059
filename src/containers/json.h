#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// Keeps the order of keys, and repeated keys. Takes NaN and Infinity, as Python writes them. Throws DamagedError.
Value parse_json(std::string_view json);
/// Throws what parse_json() would for bad syntax, and builds nothing.
void check_json(std::string_view json);
/// How many keys the outermost object has, other than `ignored`. Builds nothing, and throws as check_json() does.
std::uint64_t count_json_keys(std::string_view json, std::string_view ignored);

struct JsonStyle {
  int indent = 0;  ///< 0 for one line without spaces.
  bool ascii = false;
  /// Escapes whatever printable() would, where JSON itself allows some of that.
  bool for_terminal = false;
  /// Writes NaN and Infinity as Python does, rather than null.
  bool python_floats = false;
};

/// Values that JSON lacks (bytes, classes, objects, tensors) are written as descriptions, for people to read.
std::string to_json(const Value& value, const JsonStyle& style = {});

bool is_utf8(std::string_view bytes);

}  // namespace tensorkeep
