#pragma once

#include "conventions/configurations.h"
#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/observer.h"

namespace tensorkeep {

/// Quantised tensors become float32, and their scales go. Those of a scheme that we do not decode stay as they are.
Checkpoint dequantise(Checkpoint checkpoint, const StatedQuantisation& stated, const Observer& observer);

inline bool holds_codes(const Tensor& tensor) {
  return tensor.quantisation || kind_of(tensor.dtype) == DTypeKind::kQuantised;
}

/// Throws Error, naming the scheme, if one of the model's tensors is still quantised.
void require_dequantised(const Checkpoint& checkpoint);

}  // namespace tensorkeep
