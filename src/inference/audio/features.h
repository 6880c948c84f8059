#pragma once

#include <span>

#include "tensorkeep/core/matrix.h"

// Samples lie between -1 and 1. Results have a row a frame.

namespace tensorkeep {

/// KerasDeepSpeech's log spectrogram: 161 bins at 16 kHz.
Matrix deepspeech_spectrogram(std::span<const float> samples, int rate);
/// KerasDeepSpeech's 26 coefficients, as python_speech_features computes them.
Matrix deepspeech_mfcc(std::span<const float> samples, int rate);
/// Whisper's log-mel spectrogram of the samples at 16 kHz, padded to 30 seconds.
Matrix whisper_features(std::span<const float> samples, std::size_t bins);

inline constexpr int kDeltaChannels = 3;
/// Each value, followed by its first and second difference in time, as Kaldi computes them over two frames each way.
Matrix with_deltas(const Matrix& features);

}  // namespace tensorkeep
