#pragma once

#include <string_view>

#include "tensorkeep/core/checkpoint.h"

// icefall keeps the mean of the weights since the first batch, and adds to it every few hundred batches.

namespace tensorkeep {

/// The part of a save that holds the mean, and the entry from which the trainer's scripts load a model.
inline constexpr std::string_view kRunningMeanPart = "model_avg";
inline constexpr std::string_view kModelEntry = "model";

/// "epoch-3.pt", as against "checkpoint-4000.pt".
bool is_saved_by_epoch(std::string_view name);

/// How many batches a save's mean covers. Throws Error if the save does not say.
std::int64_t batches_in_running_mean(const Checkpoint& save);

}  // namespace tensorkeep
