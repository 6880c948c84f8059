#pragma once

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/observer.h"

namespace tensorkeep {

/// Quantised tensors become float32, and their scales go. Those of a scheme that we do not decode stay as they are.
/// `stated_block` is the shape of the blocks that share a scale, if the model's configuration gives it.
Checkpoint dequantise(Checkpoint checkpoint, const Shape& stated_block, const Observer& observer);

/// Throws Error, naming the scheme, if one of the model's tensors is still quantised.
void require_dequantised(const Checkpoint& checkpoint);

}  // namespace tensorkeep
