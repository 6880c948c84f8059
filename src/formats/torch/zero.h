#pragma once

#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/file_system.h"

// DeepSpeed's ZeRO keeps the float32 weights in its optimizer, as flat vectors that the ranks share.

namespace tensorkeep::torch {

/// The trained weights, under the names that `param_shapes` gives. `optimizer_paths` are in the order of the ranks.
std::vector<Tensor> read_master_weights(FileSystem& fs, const Value& param_shapes,
                                        const std::vector<std::string>& optimizer_paths);

/// Under stage 3, the weights that are not trained. `model_paths` are in the order of the ranks.
std::vector<Tensor> read_frozen_weights(FileSystem& fs, const Checkpoint& first,
                                        const std::vector<std::string>& model_paths);

}  // namespace tensorkeep::torch
