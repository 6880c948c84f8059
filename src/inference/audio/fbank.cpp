#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/simd.h"
#include "inference/audio/features.h"
#include "inference/audio/lane_fft.h"
#include "inference/audio/spectrum.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kFramesInLanes = LaneFft::kLanes;

struct Triangle {
  std::size_t first_bin = 0;
  std::vector<float> gains;
};

/// Of equal height, and straight on the mel scale.
std::vector<Triangle> kaldi_triangles(const FbankOptions& options, std::size_t fft_size) {
  const auto mel_of = [](double hz) { return std::log1p(hz / 700); };
  const double low = mel_of(options.low_hz);
  const double width = (mel_of(options.highest_hz()) - low) / static_cast<double>(options.bins + 1);
  std::vector<Triangle> triangles(options.bins);
  for (std::size_t bin = 0; bin < fft_size / 2; ++bin) {
    // Triangle i has its peak at i + 1.
    const double place =
        (mel_of(static_cast<double>(bin) * options.rate / static_cast<double>(fft_size)) - low) / width;
    for (const double peak : {std::floor(place), std::floor(place) + 1}) {
      if (peak < 1 || peak > static_cast<double>(options.bins)) continue;
      Triangle& triangle = triangles[static_cast<std::size_t>(peak) - 1];
      if (triangle.gains.empty()) triangle.first_bin = bin;
      triangle.gains.push_back(static_cast<float>(1 - std::abs(place - peak)));
    }
  }
  return triangles;
}

/// With `before` samples in front, and at least `size` in all. The first and the last sample are repeated.
std::vector<float> mirrored(std::span<const float> samples, std::int64_t before, std::size_t size) {
  const std::int64_t count = std::ssize(samples);
  std::vector<float> padded(size);
  for (std::int64_t i = 0; i < std::ssize(padded); ++i) {
    std::int64_t at = i - before;
    while (at < 0 || at >= count) at = at < 0 ? -at - 1 : 2 * count - 1 - at;
    padded[i] = samples[at];
  }
  return padded;
}

/// Takes each lane's mean off, pre-emphasises, and applies the window.
void prepare_frames(float* lanes, std::span<const float> window) {
  std::array<float, kFramesInLanes> means{};
  for (std::size_t i = 0; i < window.size(); ++i) {
    for (std::size_t lane = 0; lane < kFramesInLanes; ++lane) means[lane] += lanes[i * kFramesInLanes + lane];
  }
  std::array<float, kFramesInLanes> earlier{};
  for (std::size_t lane = 0; lane < kFramesInLanes; ++lane) {
    means[lane] /= static_cast<float>(window.size());
    earlier[lane] = lanes[lane] - means[lane];
  }
  for (std::size_t i = 0; i < window.size(); ++i) {
    for (std::size_t lane = 0; lane < kFramesInLanes; ++lane) {
      const float centred = lanes[i * kFramesInLanes + lane] - means[lane];
      lanes[i * kFramesInLanes + lane] = (centred - 0.97F * earlier[lane]) * window[i];
      earlier[lane] = centred;
    }
  }
}

std::array<float, kFramesInLanes> energies_under(const Triangle& triangle, const float* real, const float* imaginary) {
  std::array<float, kFramesInLanes> sums{};
  for (std::size_t i = 0; i < triangle.gains.size(); ++i) {
    const std::size_t at = (triangle.first_bin + i) * kFramesInLanes;
    for (std::size_t lane = 0; lane < kFramesInLanes; ++lane)
      sums[lane] +=
          triangle.gains[i] * (real[at + lane] * real[at + lane] + imaginary[at + lane] * imaginary[at + lane]);
  }
  return sums;
}

}  // namespace

Matrix kaldi_energies(std::span<const float> samples, const FbankOptions& options) {
  const std::size_t size = options.samples_in(options.window_ms);
  const std::size_t hop = options.samples_in(options.hop_ms);
  std::size_t count = samples.size() < size ? 0 : 1 + (samples.size() - size) / hop;
  std::vector<float> padded;
  if (!options.snip_edges) {
    count = (samples.size() + hop / 2) / hop;
    const std::int64_t before = static_cast<std::int64_t>(size / 2) - static_cast<std::int64_t>(hop / 2);
    if (count > 0) padded = mirrored(samples, before, (count - 1) * hop + size);
    samples = padded;
  }
  // Povey's.
  std::vector<float> window = hann_window(size, true);
  for (float& gain : window) gain = std::pow(gain, 0.85F);
  const std::size_t fft_size = std::bit_ceil(size);
  const std::vector<Triangle> triangles = kaldi_triangles(options, fft_size);
  LaneFft fft(fft_size);
  std::vector<float> real;
  std::vector<float> imaginary;
  Matrix energies(count, options.bins);
  for (std::size_t first = 0; first < count; first += kFramesInLanes) {
    const std::size_t lanes = std::min(kFramesInLanes, count - first);
    real.assign(fft_size * kFramesInLanes, 0);
    imaginary.assign(real.size(), 0);
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      for (std::size_t i = 0; i < size; ++i) real[i * kFramesInLanes + lane] = samples[(first + lane) * hop + i];
    }
    vectorised([&] { prepare_frames(real.data(), window); });
    fft.transform(real, imaginary);
    vectorised([&] {
      for (std::size_t bin = 0; bin < triangles.size(); ++bin) {
        const auto sums = energies_under(triangles[bin], real.data(), imaginary.data());
        for (std::size_t lane = 0; lane < lanes; ++lane) energies[first + lane][bin] = sums[lane];
      }
    });
  }
  return energies;
}

}  // namespace tensorkeep
