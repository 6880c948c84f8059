#pragma once

#include <span>

#include "tensorkeep/core/matrix.h"
#include "tensorkeep/inference/audio/fbank_options.h"

// Samples lie between -1 and 1. Results have a row a frame.

namespace tensorkeep {

/// KerasDeepSpeech's log spectrogram: 161 bins at 16 kHz.
Matrix deepspeech_spectrogram(std::span<const float> samples, int rate);
/// KerasDeepSpeech's 26 coefficients, as python_speech_features computes them.
Matrix deepspeech_mfcc(std::span<const float> samples, int rate);
/// Whisper's log-mel spectrogram of the samples at 16 kHz, padded to 30 seconds.
Matrix whisper_features(std::span<const float> samples, std::size_t bins);

/// Kaldi's filter-bank energies, without dither, and before the logarithm. The samples may have any scale.
Matrix kaldi_energies(std::span<const float> samples, const FbankOptions& options);

/// The log-mel spectrogram of NeMo's preprocessor since version 2.5, without the frame that it masks.
/// An `fft_size` of 0 is the power of two that holds the window.
Matrix nemo_features(std::span<const float> samples, const FbankOptions& options, std::size_t fft_size);
/// Gives each column a mean of 0 and a deviation of 1, as NeMo's "per_feature" does.
void normalise_columns(Matrix& features);

inline constexpr int kDeltaChannels = 3;
/// Each value, followed by its first and second difference in time, as Kaldi computes them over two frames each way.
Matrix with_deltas(const Matrix& features);

}  // namespace tensorkeep
