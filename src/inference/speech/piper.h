#pragma once

#include "tensorkeep/core/observer.h"
#include "tensorkeep/inference/networks/network.h"

namespace tensorkeep {

/// The ids of a sentence's phonemes, from espeak-ng, as the voice that `config` describes takes them.
std::vector<int> piper_phonemes(const std::string& sentence, const Value& config, const Observer& observer);

/// The voice's own settings for noise and speed.
Tensor piper_scales(const Value& config);

}  // namespace tensorkeep
