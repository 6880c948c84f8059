#pragma once

#include <map>
#include <string>

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep::tf {

/// For each weight that has a moving-average copy, that copy's name. They come from tf.train.ExponentialMovingAverage,
/// from MovingAverage optimizers, or from a Keras optimizer with `use_ema`.
std::map<std::string, std::string> moving_average_copies(const Checkpoint& checkpoint);

/// Gives those weights their copies' values. Throws Error if there are none.
Checkpoint with_moving_averages(Checkpoint checkpoint);

}  // namespace tensorkeep::tf
