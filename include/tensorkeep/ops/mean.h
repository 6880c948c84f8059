#pragma once

#include <optional>
#include <vector>

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep {

struct MeanOptions {
  /// One per input; all 1 if empty. They may be negative, but must not sum to zero.
  std::vector<double> weights;
  /// The input that gives the structure, and all that is not averaged.
  std::size_t newest = 0;
  /// Rounds the means to this dtype, rather than to the stored one.
  std::optional<DType> dtype;
};

/// The weighted mean of the model's floating-point tensors, matched by name. Sums weight × value in float64 in the
/// order of the inputs, divides by the weights' sum, and rounds once.
///
/// Throws MismatchError if names, shapes or dtypes differ. Reading the result throws Error on meeting NaN, an infinity
/// that is not the same in every input, or a variance that comes out negative.
Checkpoint mean(const std::vector<Checkpoint>& inputs, const MeanOptions& options);

bool is_averaged(const Tensor& tensor);

}  // namespace tensorkeep
