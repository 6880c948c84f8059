#pragma once

#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/observer.h"

// The steps of `--model-only`. All need a checkpoint that has its facts.

namespace tensorkeep {

/// The action of a Tally, for tensors, values and files alike.
inline constexpr const char* kLeftOutAsState = "left out as training state";

/// If all that is left of `whole` is a copy of a model, such as its moving average: what the copy lacks of that model,
/// under the names that its loader expects.
std::vector<Tensor> lacking_from_copy(const Checkpoint& left, const std::vector<Tensor>& whole);

/// Adds what lacking_from_copy() gave, and says so.
void complete_copy(Checkpoint& checkpoint, const std::vector<Tensor>& lacking, const Observer& observer);

/// Drops all but the models, and gives the main one the names that its loader expects. `keeps_extra_state` is for
/// when the names will not be edited, so that the modules' extra state still fits them.
void keep_model_only(Checkpoint& checkpoint, bool keeps_extra_state, const Observer& observer);

}  // namespace tensorkeep
