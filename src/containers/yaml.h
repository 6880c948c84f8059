#pragma once

#include <string_view>

#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// YAML as programs dump their settings: maps and lists in block style, an entry a line. A scalar that goes on over
/// several lines keeps only its first, and anchors and tags stay text. Throws Error past the limit on nesting.
Value parse_dumped_yaml(std::string_view content);

}  // namespace tensorkeep
