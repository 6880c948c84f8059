#pragma once

#include "tensorkeep/core/checkpoint.h"

// Long strings and long lists of numbers would swell a manifest past what can be read, so a step stores them as it
// stores tensors, under names such as "tensorkeep_values/bytes/0".

namespace tensorkeep {

/// Puts such tensors in the place of the large values in the tree.
void store_large_values_as_data(Checkpoint& state);

/// The reverse. It reads those tensors.
void read_large_values(Checkpoint& step);

/// Throws Error if they are more than read_large_values() takes.
void check_large_values(const Checkpoint& step);

bool is_large_value(std::string_view tensor_name);

}  // namespace tensorkeep
