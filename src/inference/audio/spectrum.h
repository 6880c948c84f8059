#pragma once

#include <span>
#include <vector>

#include "tensorkeep/core/matrix.h"

namespace tensorkeep {

/// Periodic, as librosa's and PyTorch's are; or symmetric, as NumPy's is.
std::vector<float> hann_window(std::size_t size, bool symmetric = false);

/// |FFT|² of each whole frame, which is windowed and then padded to `fft_size`.
Matrix power_spectrum(std::span<const float> samples, std::span<const float> window, std::size_t hop,
                      std::size_t fft_size);

/// librosa's mel filters, a row each: Slaney's scale, and equal areas.
Matrix mel_filters(std::size_t count, std::size_t fft_size, double rate, double low_hz, double high_hz);

/// The energy that each filter lets through, for each frame.
Matrix filtered(const Matrix& spectrum, const Matrix& filters);

}  // namespace tensorkeep
