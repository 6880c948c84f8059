#pragma once

#include <map>
#include <string>
#include <string_view>

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep::tf {

/// What chooses the copies as a part, although they lie among the weights.
inline constexpr std::string_view kMovingAveragePart = "ema";

/// For each weight that has a moving-average copy, that copy's name. They come from tf.train.ExponentialMovingAverage,
/// from MovingAverage optimizers, or from a Keras optimizer with `use_ema`.
std::map<std::string, std::string> moving_average_copies(const Checkpoint& checkpoint);

/// Gives those weights their copies' values. Throws Error if there are none.
Checkpoint with_moving_averages(Checkpoint checkpoint);

}  // namespace tensorkeep::tf
