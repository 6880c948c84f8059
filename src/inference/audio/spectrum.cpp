#include "inference/audio/spectrum.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <tuple>

#include "inference/audio/lane_fft.h"

namespace tensorkeep {

std::vector<float> hann_window(std::size_t size, bool symmetric) {
  std::vector<float> window(size);
  for (std::size_t i = 0; i < size; ++i)
    window[i] = static_cast<float>(0.5 - 0.5 * std::cos(2 * std::numbers::pi * static_cast<double>(i) /
                                                        static_cast<double>(symmetric ? size - 1 : size)));
  return window;
}

Matrix power_spectrum(std::span<const float> samples, std::span<const float> window, std::size_t hop,
                      std::size_t fft_size) {
  Matrix power(samples.size() < window.size() ? 0 : 1 + (samples.size() - window.size()) / hop, fft_size / 2 + 1);
  constexpr std::size_t kLanes = LaneFft::kLanes;
  LaneFft fft(fft_size);
  for (std::size_t first = 0; first < power.rows; first += kLanes) {
    const std::size_t frames = std::min(kLanes, power.rows - first);
    std::vector<float> real(fft_size * kLanes);
    std::vector<float> imaginary(real.size());
    for (std::size_t lane = 0; lane < frames; ++lane) {
      for (std::size_t i = 0; i < std::min(window.size(), fft_size); ++i)
        real[i * kLanes + lane] = samples[(first + lane) * hop + i] * window[i];
    }
    fft.transform(real, imaginary);
    for (std::size_t lane = 0; lane < frames; ++lane) {
      for (std::size_t bin = 0, at = lane; bin < power.columns; ++bin, at += kLanes)
        power[first + lane][bin] = real[at] * real[at] + imaginary[at] * imaginary[at];
    }
  }
  return power;
}

Matrix mel_filters(std::size_t count, std::size_t fft_size, double rate, double low_hz, double high_hz) {
  // Linear up to 1,000 Hz, which is 15 mels, and logarithmic above.
  const double log_step = std::log(6.4) / 27;
  const auto mel_of = [&](double hz) { return hz < 1000 ? hz * 0.015 : 15 + std::log(hz / 1000) / log_step; };
  const auto edge = [&](std::size_t i) {
    const double mel =
        std::lerp(mel_of(low_hz), mel_of(high_hz), static_cast<double>(i) / static_cast<double>(count + 1));
    return mel < 15 ? mel / 0.015 : 1000 * std::exp(log_step * (mel - 15));
  };
  Matrix filters(count, fft_size / 2 + 1);
  for (std::size_t i = 0; i < count; ++i) {
    const auto [left, peak, right] = std::tuple(edge(i), edge(i + 1), edge(i + 2));
    for (std::size_t bin = 0; bin < filters.columns; ++bin) {
      const double hz = static_cast<double>(bin) * rate / static_cast<double>(fft_size);
      filters[i][bin] = static_cast<float>(
          std::max(0.0, std::min((hz - left) / (peak - left), (right - hz) / (right - peak))) * 2 / (right - left));
    }
  }
  return filters;
}

Matrix filtered(const Matrix& spectrum, const Matrix& filters) {
  Matrix energies(spectrum.rows, filters.rows);
  for (std::size_t i = 0; i < filters.rows; ++i) {
    const auto passes = [](float gain) { return gain != 0; };
    const auto first = std::ranges::find_if(filters[i], passes);
    const auto end = std::find_if_not(first, filters[i].end(), passes);
    for (std::size_t t = 0; t < spectrum.rows; ++t)
      energies[t][i] =
          static_cast<float>(std::inner_product(first, end, spectrum[t].begin() + (first - filters[i].begin()), 0.0));
  }
  return energies;
}

}  // namespace tensorkeep
