#pragma once

#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/observer.h"

namespace tensorkeep {

/// The named models inside one file, such as "state_dict" and "state_dict_ema", with the default one first.
/// Empty if it is one flat model. `Checkpoint::parts` says why each was taken so.
std::vector<std::string> parts_in(const Checkpoint& checkpoint);

/// That model alone, under the names that its loader expects. A moving average gets what it lacks, such as buffers,
/// from its model. Throws Error if there is no such part, or if it is not certain which of its tensors is which.
Checkpoint take_part(Checkpoint checkpoint, const std::string& name, const Observer& observer = {});

}  // namespace tensorkeep
