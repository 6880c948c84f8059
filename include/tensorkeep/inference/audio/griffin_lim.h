#pragma once

#include <vector>

#include "tensorkeep/core/matrix.h"

namespace tensorkeep {

/// Hann windows, centred on each hop, as librosa takes them.
struct Framing {
  std::size_t fft_size = 1024;
  std::size_t window = 1024;
  std::size_t hop = 256;
};

/// A signal whose spectrum has about these magnitudes, by Griffin-Lim with momentum from zero phase, on all cores.
std::vector<float> griffin_lim(const Matrix& magnitudes, const Framing& framing, int iterations);

/// The magnitudes that the pseudo-inverse of `filters`, which are mel_filters(), gives; none negative.
Matrix unfiltered(const Matrix& mel, const Matrix& filters);

}  // namespace tensorkeep
