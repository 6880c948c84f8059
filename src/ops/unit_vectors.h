#pragma once

#include <vector>

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep {

/// The weighted mean of unit vectors, scaled back to length 1. `plain_mean` is their ordinary mean, which has the
/// result's dtype and shape; reading it raises the errors that any mean does.
SourcePtr mean_direction(const Tensor& plain_mean, std::vector<Tensor> inputs, std::vector<double> weights,
                         std::size_t newest);

}  // namespace tensorkeep
