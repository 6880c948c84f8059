#include "inference/audio/features.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <tuple>

#include "inference/audio/spectrum.h"

namespace tensorkeep {
namespace {

/// Triangles on HTK's mel scale, with their corners rounded down to whole bins.
Matrix coarse_mel_filters(std::size_t count, std::size_t fft_size, double rate) {
  const auto corner = [&](std::size_t i) {
    const double mel = 2595 * std::log10(1 + rate / 1400) * static_cast<double>(i) / static_cast<double>(count + 1);
    return std::floor(static_cast<double>(fft_size + 1) * 700 * (std::pow(10, mel / 2595) - 1) / rate);
  };
  Matrix filters(count, fft_size / 2 + 1);
  for (std::size_t i = 0; i < count; ++i) {
    const auto [left, peak, right] = std::tuple(corner(i), corner(i + 1), corner(i + 2));
    for (auto bin = static_cast<std::size_t>(left); bin < static_cast<std::size_t>(right); ++bin) {
      const auto at = static_cast<double>(bin);
      filters[i][bin] = static_cast<float>(at < peak ? (at - left) / (peak - left) : (right - at) / (right - peak));
    }
  }
  return filters;
}

}  // namespace

Matrix deepspeech_spectrogram(std::span<const float> samples, int rate) {
  const std::vector<float> window = hann_window(rate / 50, true);
  const double scale = rate * std::inner_product(window.begin(), window.end(), window.begin(), 0.0);
  Matrix power = power_spectrum(samples, window, rate / 100, window.size());
  for (std::size_t i = 0; i < power.values.size(); ++i) {
    const bool is_inner = i % power.columns > 0 && i % power.columns + 1 < power.columns;
    power.values[i] = static_cast<float>(std::log(power.values[i] * (is_inner ? 2 : 1) / scale + 1e-14));
  }
  return power;
}

Matrix deepspeech_mfcc(std::span<const float> samples, int rate) {
  constexpr std::size_t kCount = 26;
  constexpr std::size_t kFftSize = 512;
  constexpr double kLifter = 22;
  const std::vector<float> window(std::lround(0.025 * rate), 1);
  const std::size_t hop = std::lround(0.01 * rate);
  // The last frame is padded.
  std::vector<float> emphasised(window.size() +
                                (std::max(samples.size(), window.size()) - window.size() + hop - 1) / hop * hop);
  for (std::size_t i = 0; i < samples.size(); ++i)
    emphasised[i] = static_cast<float>(32768 * (samples[i] - (i > 0 ? 0.97 * samples[i - 1] : 0)));
  const Matrix power = power_spectrum(emphasised, window, hop, kFftSize);
  Matrix energies = filtered(power, coarse_mel_filters(kCount, kFftSize, rate));
  const auto log_of = [](double energy) {
    return static_cast<float>(std::log(energy > 0 ? energy / kFftSize : std::numeric_limits<double>::epsilon()));
  };
  std::ranges::transform(energies.values, energies.values.begin(), log_of);
  Matrix cepstra(power.rows, kCount);
  for (std::size_t k = 1; k < kCount; ++k) {
    const double angle = std::numbers::pi * static_cast<double>(k);
    std::vector<double> basis(kCount);
    for (std::size_t i = 0; i < kCount; ++i)
      basis[i] = (1 + kLifter / 2 * std::sin(angle / kLifter)) * std::sqrt(2.0 / kCount) *
                 std::cos(angle * (static_cast<double>(i) + 0.5) / kCount);
    for (std::size_t t = 0; t < power.rows; ++t)
      cepstra[t][k] = static_cast<float>(std::inner_product(basis.begin(), basis.end(), energies[t].begin(), 0.0));
  }
  for (std::size_t t = 0; t < power.rows; ++t)
    cepstra[t][0] = log_of(std::accumulate(power[t].begin(), power[t].end(), 0.0));
  return cepstra;
}

Matrix whisper_features(std::span<const float> samples, std::size_t bins) {
  constexpr std::size_t kRate = 16000, kWindow = 400, kHop = 160, kLength = 30 * kRate, kMargin = kWindow / 2;
  std::vector<float> padded(kLength + kWindow - kHop);
  std::ranges::copy(samples.first(std::min(samples.size(), kLength)), padded.begin() + kMargin);
  for (std::size_t i = 1; i <= kMargin; ++i) padded[kMargin - i] = padded[kMargin + i];
  for (std::size_t i = kMargin + kLength; i < padded.size(); ++i) padded[i] = padded[2 * (kMargin + kLength - 1) - i];
  Matrix mel = filtered(power_spectrum(padded, hann_window(kWindow), kHop, kWindow),
                        mel_filters(bins, kWindow, kRate, 0, kRate / 2.0));
  const float floor = std::max(std::ranges::max(mel.values) * 1e-8F, 1e-10F);
  for (float& energy : mel.values) energy = (std::log10(std::max(energy, floor)) + 4) / 4;
  return mel;
}

Matrix nemo_features(std::span<const float> samples, const FbankOptions& options, std::size_t fft_size) {
  const std::size_t window = options.samples_in(options.window_ms);
  const std::size_t hop = options.samples_in(options.hop_ms);
  fft_size = std::max(fft_size == 0 ? std::bit_ceil(window) : fft_size, window);
  // The window lies in the middle of the FFT's span, which is centred on the hop.
  const std::size_t margin = fft_size / 2 - (fft_size - window) / 2;
  std::vector<float> padded(margin + samples.size() + window);
  for (std::size_t i = 0; i < samples.size(); ++i)
    padded[margin + i] = samples[i] - (i > 0 ? 0.97F * samples[i - 1] : 0);
  Matrix mel = filtered(power_spectrum(padded, hann_window(window, true), hop, fft_size),
                        mel_filters(options.bins, fft_size, options.rate, options.low_hz, options.highest_hz()));
  mel.resize(samples.size() / hop, mel.columns);
  for (float& energy : mel.values) energy = std::log(energy + 0x1p-24F);
  return mel;
}

void normalise_columns(Matrix& features) {
  const auto count = static_cast<double>(features.rows);
  for (std::size_t column = 0; column < features.columns; ++column) {
    double mean = 0;
    double squares = 0;
    for (std::size_t t = 0; t < features.rows; ++t) mean += features[t][column] / count;
    for (std::size_t t = 0; t < features.rows; ++t) squares += std::pow(features[t][column] - mean, 2);
    const double deviation = std::sqrt(squares / std::max(count - 1, 1.0)) + 1e-5;
    for (std::size_t t = 0; t < features.rows; ++t)
      features[t][column] = static_cast<float>((features[t][column] - mean) / deviation);
  }
}

Matrix with_deltas(const Matrix& features) {
  constexpr std::size_t kReach = 4;
  // In hundredths. The last is the one before it, applied twice.
  constexpr std::array<std::array<float, 2 * kReach + 1>, kDeltaChannels> kTaps{
      {{0, 0, 0, 0, 100, 0, 0, 0, 0}, {0, 0, -20, -10, 0, 10, 20, 0, 0}, {4, 4, 1, -4, -10, -4, 1, 4, 4}}};
  Matrix all(features.rows, features.columns * kDeltaChannels);
  for (std::size_t t = 0; t < all.rows; ++t) {
    for (std::size_t tap = 0; tap <= 2 * kReach; ++tap) {
      const auto frame = features[std::clamp(t + tap, kReach, all.rows - 1 + kReach) - kReach];
      for (std::size_t i = 0; i < all.columns; ++i)
        all[t][i] += kTaps[i % kDeltaChannels][tap] / 100 * frame[i / kDeltaChannels];
    }
  }
  return all;
}

}  // namespace tensorkeep
