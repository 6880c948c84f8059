#pragma once

#include "tensorkeep/inference/networks/networks.h"
#include "tensorkeep/search/scores.h"

namespace tensorkeep {

/// Transcribes up to 30 seconds with a Whisper model from Optimum, without time stamps, in the language that it hears.
Hypothesis transcribe_with_whisper(const Networks& networks, const Tokenizer& tokenizer, const Matrix& features,
                                   std::size_t beam);

}  // namespace tensorkeep
