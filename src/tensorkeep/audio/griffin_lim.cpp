#include "tensorkeep/audio/griffin_lim.h"

#include <kissfft/kissfft.hh>
#include <numeric>
#include <utility>

#include "tensorkeep/audio/spectrum.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Complex = std::complex<float>;

/// Two real frames go through each complex FFT: one as its real part, and one as its imaginary part.
class PhaseFinder {
 public:
  PhaseFinder(const Matrix& magnitudes, const Framing& framing)
      : magnitudes_(magnitudes),
        size_(framing.fft_size),
        hop_(framing.hop),
        pairs_((magnitudes.rows + 1) / 2),
        window_(size_),
        signal_(size_ + 2 * pairs_ * hop_),
        gain_(signal_.size()),
        frames_(pairs_ * size_),
        previous_(2 * pairs_ * magnitudes.columns) {
    std::ranges::copy(hann_window(framing.window),
                      window_.begin() + static_cast<std::ptrdiff_t>((size_ - framing.window) / 2));
    for (std::size_t t = 0; t < magnitudes.rows; ++t) {
      for (std::size_t i = 0; i < size_; ++i) gain_[t * hop_ + i] += window_[i] * window_[i];
    }
    // Outside the signal, the padding stays silent.
    for (std::size_t i = 0; i < gain_.size(); ++i)
      gain_[i] = i >= size_ / 2 && i - size_ / 2 < length() && gain_[i] > 1e-8F
                     ? 1 / (gain_[i] * static_cast<float>(size_))
                     : 0;
  }

  std::vector<float> run(int iterations) {
    constexpr std::size_t kPairsAtOnce = 16;
    std::vector<Worker> workers(
        core_count(), {{size_, false}, {size_, true}, std::vector<Complex>(size_), std::vector<Complex>(size_)});
    for (int round = 0; round <= iterations; ++round) {
      parallel_for(
          (pairs_ + kPairsAtOnce - 1) / kPairsAtOnce, workers.size(), [&](std::size_t share, std::size_t worker) {
            for (std::size_t pair = share * kPairsAtOnce; pair < std::min(pairs_, (share + 1) * kPairsAtOnce); ++pair)
              refine(pair, round == 0, workers[worker]);
          });
      std::ranges::fill(signal_, 0);
      for (std::size_t pair = 0; pair < pairs_; ++pair) {
        for (std::size_t i = 0; i < size_; ++i)
          signal_[2 * pair * hop_ + i] += frames_[pair * size_ + i].real() * window_[i];
        for (std::size_t i = 0; i < size_; ++i)
          signal_[(2 * pair + 1) * hop_ + i] += frames_[pair * size_ + i].imag() * window_[i];
      }
      std::ranges::transform(signal_, gain_, signal_.begin(), std::multiplies());
    }
    const auto kept = std::span(signal_).subspan(size_ / 2, length());
    return {kept.begin(), kept.end()};
  }

 private:
  struct Worker {
    kissfft<float> forward;
    kissfft<float> backward;
    std::vector<Complex> samples;
    std::vector<Complex> bins;
  };

  std::size_t length() const { return (magnitudes_.rows - 1) * hop_; }

  void refine(std::size_t pair, bool is_first_round, Worker& worker) {
    constexpr float kMomentum = 0.99F / 1.99F;
    const float* samples = &signal_[2 * pair * hop_];
    for (std::size_t i = 0; i < size_; ++i)
      worker.samples[i] = {samples[i] * window_[i], samples[hop_ + i] * window_[i]};
    worker.forward.transform(worker.samples.data(), worker.bins.data());
    const auto with_wanted_magnitude = [&](std::size_t t, std::size_t bin, Complex found) {
      const Complex pushed = found - kMomentum * std::exchange(previous_[t * magnitudes_.columns + bin], found);
      const float wanted = t < magnitudes_.rows ? magnitudes_[t][bin] : 0;
      return is_first_round
                 ? Complex(wanted)
                 : pushed *
                       (wanted / std::sqrt(pushed.real() * pushed.real() + pushed.imag() * pushed.imag() + 1e-30F));
    };
    for (std::size_t bin = 0; bin < magnitudes_.columns; ++bin) {
      Complex& up = worker.bins[bin];
      Complex& down = worker.bins[bin == 0 ? 0 : size_ - bin];
      const Complex a = with_wanted_magnitude(2 * pair, bin, {up.real() + down.real(), up.imag() - down.imag()});
      const Complex b = with_wanted_magnitude(2 * pair + 1, bin, {up.imag() + down.imag(), down.real() - up.real()});
      up = {a.real() - b.imag(), a.imag() + b.real()};
      down = {a.real() + b.imag(), b.real() - a.imag()};
    }
    worker.backward.transform(worker.bins.data(), &frames_[pair * size_]);
  }

  const Matrix& magnitudes_;
  std::size_t size_;
  std::size_t hop_;
  std::size_t pairs_;
  std::vector<float> window_;
  std::vector<float> signal_;
  std::vector<float> gain_;
  std::vector<Complex> frames_;
  std::vector<Complex> previous_;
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

std::string to_wav(std::span<const float> samples, int rate) {
  float peak = 1;
  for (const float sample : samples) {
    if (!std::isfinite(sample)) fail("the audio holds NaN or infinity");
    peak = std::max(peak, std::abs(sample));
  }
  const auto bytes = static_cast<std::uint32_t>(2 * samples.size());
  std::string wav = "RIFF";
  append(wav, bytes + 36);
  wav += "WAVEfmt ";
  // The chunk's size; PCM and one channel; samples and bytes a second; two bytes a frame and 16 bits a sample.
  for (const int field : {16, 1 | 1 << 16, rate, 2 * rate, 2 | 16 << 16}) append(wav, field);
  wav += "data";
  append(wav, bytes);
  for (const float sample : samples) append(wav, static_cast<std::int16_t>(std::lround(sample / peak * INT16_MAX)));
  return wav;
}

}  // namespace tensorkeep
