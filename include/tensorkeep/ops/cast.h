#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/observer.h"

namespace tensorkeep {

/// Gives the model's floating-point tensors another float dtype, rounding once. Optimizer state keeps its precision.
/// Throws Error for quantised weights; reading the result throws if a finite value would become infinite.
Checkpoint cast(Checkpoint checkpoint, DType dtype, const Observer& observer = {});

/// The dtype that a cast to `wanted` gives this tensor.
DType dtype_after_cast(const Tensor& tensor, DType wanted);

/// Converts each tensor for which `new_dtype` gives another dtype, and returns their names. Ties stay.
std::vector<std::string> convert_tensors(Checkpoint& checkpoint, const std::function<DType(const Tensor&)>& new_dtype);

/// Throws Error, naming it, if a model tensor's numbers mean nothing without scales or indices that are stored apart.
/// `only_casting` lets through the floats that have no scales: eight-bit ones, and the values of sparse tensors.
void require_plain_numbers(const Checkpoint& checkpoint, std::string_view verb, bool only_casting = false);
void require_float_dtype(DType dtype);

}  // namespace tensorkeep
