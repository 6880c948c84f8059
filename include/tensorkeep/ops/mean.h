#pragma once

#include <optional>
#include <string>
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
/// order of the inputs, divides by the weights' sum, and rounds once. Unit vectors are scaled back to length 1.
///
/// Throws MismatchError if names, shapes or dtypes differ. Reading the result throws Error on meeting NaN, an infinity
/// that is not the same in every input, or a variance that comes out negative.
Checkpoint mean(const std::vector<Checkpoint>& inputs, const MeanOptions& options);

bool is_averaged(const Tensor& tensor);

/// What mean() takes from the newest input although the inputs differ in it: float tensors of the role `other`, the
/// model's integer tensors that are no mere counters, and a graph's constants. Reads each up to its first difference,
/// and never an optimizer's state.
std::vector<std::string> differing_but_not_averaged(const std::vector<Checkpoint>& inputs, std::size_t newest);

}  // namespace tensorkeep
