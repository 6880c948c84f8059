#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// Stable-Baselines3's zip: a file of torch.save for the policy and for each optimizer, and the agent's settings.
Format stable_baselines_format();

}  // namespace tensorkeep
