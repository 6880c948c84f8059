#pragma once

#include <functional>
#include <string>

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep {

/// Renames tensors, in the tree too. Throws Error if one would have no name, or two would have the same.
void rename_tensors(Checkpoint& checkpoint, const std::function<std::string(const Tensor&)>& new_name);

}  // namespace tensorkeep
