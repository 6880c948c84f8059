#include "tensorkeep/inference/audio/griffin_lim.h"

#include <array>
#include <numeric>
#include <utility>

#include "core/simd.h"
#include "inference/audio/lane_fft.h"
#include "inference/audio/spectrum.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kLanes = LaneFft::kLanes;
/// Each lane's FFT takes two real frames: one as its real part, and one as its imaginary part.
constexpr std::size_t kFramesAtOnce = 2 * kLanes;

/// One bin of a block's frames.
struct Bin {
  std::array<float, kFramesAtOnce> wanted;
  /// From the round before.
  std::array<float, kFramesAtOnce> real;
  std::array<float, kFramesAtOnce> imaginary;
};

/// Gives a bin of each frame its wanted magnitude. `up` and `down` are where it and its mirror image lie.
void impose(Bin& bin, float* x, float* y, std::size_t up, std::size_t down, bool is_first_round) {
  constexpr float kMomentum = 0.99F / 1.99F;
  std::array<float, kFramesAtOnce> real;
  std::array<float, kFramesAtOnce> imaginary;
  for (std::size_t i = 0; i < kLanes; ++i) {
    real[i] = x[up + i] + x[down + i];
    imaginary[i] = y[up + i] - y[down + i];
    real[kLanes + i] = y[up + i] + y[down + i];
    imaginary[kLanes + i] = x[down + i] - x[up + i];
  }
  for (std::size_t i = 0; i < kFramesAtOnce; ++i) {
    const float a = real[i] - kMomentum * std::exchange(bin.real[i], real[i]) + (is_first_round ? 1 : 0);
    const float b = imaginary[i] - kMomentum * std::exchange(bin.imaginary[i], imaginary[i]);
    const float scale = bin.wanted[i] / std::sqrt(a * a + b * b + 1e-30F);
    real[i] = a * scale;
    imaginary[i] = b * scale;
  }
  for (std::size_t i = 0; i < kLanes; ++i) x[up + i] = real[i] - imaginary[kLanes + i];
  for (std::size_t i = 0; i < kLanes; ++i) y[up + i] = imaginary[i] + real[kLanes + i];
  for (std::size_t i = 0; i < kLanes; ++i) x[down + i] = real[i] + imaginary[kLanes + i];
  for (std::size_t i = 0; i < kLanes; ++i) y[down + i] = real[kLanes + i] - imaginary[i];
}

class PhaseFinder {
 public:
  PhaseFinder(const Matrix& magnitudes, const Framing& framing)
      : size_(framing.fft_size),
        hop_(framing.hop),
        length_((magnitudes.rows - 1) * hop_),
        window_(size_),
        signal_(size_ + round_up(magnitudes.rows, kFramesAtOnce) * hop_),
        gain_(signal_.size()),
        blocks_(round_up(magnitudes.rows, kFramesAtOnce) / kFramesAtOnce,
                {std::vector<Bin>(magnitudes.columns), std::vector<float>(size_ + kFramesAtOnce * hop_)}) {
    std::ranges::copy(hann_window(framing.window),
                      window_.begin() + static_cast<std::ptrdiff_t>((size_ - framing.window) / 2));
    for (std::size_t t = 0; t < magnitudes.rows; ++t) {
      for (std::size_t i = 0; i < size_; ++i) gain_[t * hop_ + i] += window_[i] * window_[i];
      for (std::size_t bin = 0; bin < magnitudes.columns; ++bin)
        blocks_[t / kFramesAtOnce].bins[bin].wanted[t % kFramesAtOnce] = magnitudes[t][bin];
    }
    // Outside the signal, the padding stays silent.
    for (std::size_t i = 0; i < gain_.size(); ++i)
      gain_[i] = i >= size_ / 2 && i - size_ / 2 < length_ && gain_[i] > 1e-8F
                     ? 1 / (gain_[i] * static_cast<float>(size_))
                     : 0;
  }

  std::vector<float> run(int iterations) {
    std::vector<Worker> workers(
        core_count(), {LaneFft(size_), std::vector<float>(size_ * kLanes), std::vector<float>(size_ * kLanes)});
    for (int round = 0; round <= iterations; ++round) {
      parallel_for(blocks_.size(), workers.size(),
                   [&](std::size_t block, std::size_t worker) { refine(block, round == 0, workers[worker]); });
      std::ranges::fill(signal_, 0);
      for (std::size_t block = 0; block < blocks_.size(); ++block) {
        const auto part = std::span(signal_).subspan(block * kFramesAtOnce * hop_);
        std::ranges::transform(blocks_[block].sound, part, part.begin(), std::plus());
      }
      std::ranges::transform(signal_, gain_, signal_.begin(), std::multiplies());
    }
    const auto kept = std::span(signal_).subspan(size_ / 2, length_);
    return {kept.begin(), kept.end()};
  }

 private:
  struct Block {
    std::vector<Bin> bins;
    /// Its frames, overlapped and added.
    std::vector<float> sound;
  };
  struct Worker {
    LaneFft fft;
    std::vector<float> x;
    std::vector<float> y;
  };

  void refine(std::size_t number, bool is_first_round, Worker& worker) {
    Block& block = blocks_[number];
    const auto lane_of = [&](std::size_t frame) {
      return (frame < kLanes ? worker.x : worker.y).data() + frame % kLanes;
    };
    for (std::size_t frame = 0; frame < kFramesAtOnce; ++frame) {
      const float* samples = &signal_[(number * kFramesAtOnce + frame) * hop_];
      float* lane = lane_of(frame);
      for (std::size_t i = 0; i < size_; ++i) lane[i * kLanes] = samples[i] * window_[i];
    }
    worker.fft.transform(worker.x, worker.y);
    vectorised([=, bins = std::span(block.bins), x = worker.x.data(), y = worker.y.data(), size = size_] {
      for (std::size_t bin = 0; bin < bins.size(); ++bin)
        impose(bins[bin], x, y, bin * kLanes, (bin == 0 ? 0 : size - bin) * kLanes, is_first_round);
    });
    worker.fft.transform(worker.y, worker.x);
    std::ranges::fill(block.sound, 0);
    for (std::size_t frame = 0; frame < kFramesAtOnce; ++frame) {
      const float* lane = lane_of(frame);
      for (std::size_t i = 0; i < size_; ++i) block.sound[frame * hop_ + i] += lane[i * kLanes] * window_[i];
    }
  }

  std::size_t size_;
  std::size_t hop_;
  std::size_t length_;
  std::vector<float> window_;
  std::vector<float> signal_;
  std::vector<float> gain_;
  std::vector<Block> blocks_;
};

}  // namespace

std::vector<float> griffin_lim(const Matrix& magnitudes, const Framing& framing, int iterations) {
  if (framing.hop == 0 || framing.hop > framing.window || framing.window > framing.fft_size)
    fail("a hop of {}, a window of {} and an FFT of {} samples do not fit each other", framing.hop, framing.window,
         framing.fft_size);
  if (magnitudes.columns != framing.fft_size / 2 + 1)
    fail<MismatchError>("the spectrogram has {} bins, but an FFT of {} gives {}", magnitudes.columns, framing.fft_size,
                        framing.fft_size / 2 + 1);
  return magnitudes.rows == 0 ? std::vector<float>() : PhaseFinder(magnitudes, framing).run(iterations);
}

Matrix unfiltered(const Matrix& mel, const Matrix& filters) {
  // The pseudo-inverse is Fᵀ(FFᵀ)⁻¹. Only neighbouring filters overlap, so FFᵀ is tridiagonal.
  const std::size_t count = filters.rows;
  const auto overlap = [&](std::size_t a, std::size_t b) {
    return b < count ? std::inner_product(filters[a].begin(), filters[a].end(), filters[b].begin(), 0.0) : 0;
  };
  std::vector<double> upper(count);
  std::vector<double> pivots(count);
  for (std::size_t i = 0; i < count; ++i) {
    upper[i] = overlap(i, i + 1);
    pivots[i] = overlap(i, i) * (1 + 1e-6) + 1e-20 - (i > 0 ? upper[i - 1] * upper[i - 1] / pivots[i - 1] : 0);
  }
  Matrix magnitudes(mel.rows, filters.columns);
  std::vector<double> x(count + 1);
  for (std::size_t t = 0; t < mel.rows; ++t) {
    for (std::size_t i = 0; i < count; ++i) x[i] = mel[t][i] - (i > 0 ? upper[i - 1] * x[i - 1] / pivots[i - 1] : 0);
    for (std::size_t i = count; i-- > 0;) {
      x[i] = (x[i] - upper[i] * x[i + 1]) / pivots[i];
      for (std::size_t bin = 0; bin < filters.columns; ++bin)
        magnitudes[t][bin] += static_cast<float>(x[i]) * filters[i][bin];
    }
  }
  for (float& magnitude : magnitudes.values) magnitude = std::max(magnitude, 1e-10F);
  return magnitudes;
}

}  // namespace tensorkeep
