#include "inference/audio/lane_fft.h"

#include <algorithm>
#include <numbers>

#include "core/simd.h"

namespace tensorkeep {
namespace {

/// Of two runs that lie `gap` apart: their sum, and after it their difference, turned by `root`.
void butterfly(const float* __restrict x, const float* __restrict y, std::size_t gap, float* __restrict out_x,
               float* __restrict out_y, std::size_t run, std::complex<float> root) {
  for (std::size_t i = 0; i < run; ++i) {
    const float real = x[i] - x[gap + i];
    const float imaginary = y[i] - y[gap + i];
    out_x[i] = x[i] + x[gap + i];
    out_y[i] = y[i] + y[gap + i];
    out_x[run + i] = real * root.real() - imaginary * root.imag();
    out_y[run + i] = real * root.imag() + imaginary * root.real();
  }
}

void add_turned(const float* __restrict x, const float* __restrict y, float* __restrict out_x, float* __restrict out_y,
                std::size_t run, std::complex<float> root) {
  for (std::size_t i = 0; i < run; ++i) {
    out_x[i] += x[i] * root.real() - y[i] * root.imag();
    out_y[i] += x[i] * root.imag() + y[i] * root.real();
  }
}

}  // namespace

LaneFft::LaneFft(std::size_t size) : roots_(size), spare_real_(size * kLanes), spare_imaginary_(size * kLanes) {
  for (std::size_t i = 0; i < size; ++i)
    roots_[i] = std::polar(1.0, -2 * std::numbers::pi * static_cast<double>(i) / static_cast<double>(size));
}

// Stockham's passes, one for each prime factor. They need no reordering, and their inner loops are over whole runs.
void LaneFft::transform(std::vector<float>& real, std::vector<float>& imaginary) {
  const std::size_t size = roots_.size();
  for (std::size_t stride = 1, radix = 2; stride < size; stride *= radix) {
    while (size / stride % radix != 0) ++radix;
    for (auto* spare : {&spare_real_, &spare_imaginary_})
      std::fill_n(spare->begin(), radix == 2 ? 0 : spare->size(), 0);
    vectorised([=, x = real.data(), y = imaginary.data(), out_x = spare_real_.data(), out_y = spare_imaginary_.data(),
                roots = roots_.data()] {
      const std::size_t run = stride * kLanes;
      const std::size_t gap = size / radix * kLanes;
      for (std::size_t at = 0, turn = 0; at < gap; at += run, turn += stride) {
        if (radix == 2) butterfly(x + at, y + at, gap, out_x + 2 * at, out_y + 2 * at, run, roots[turn]);
        for (std::size_t term = 0; radix > 2 && term < radix * radix; ++term) {
          const std::size_t from = term % radix;
          const std::size_t to = term / radix;
          add_turned(x + at + from * gap, y + at + from * gap, out_x + radix * at + to * run,
                     out_y + radix * at + to * run, run, roots[to * (from * size / radix + turn) % size]);
        }
      }
    });
    real.swap(spare_real_);
    imaginary.swap(spare_imaginary_);
  }
}

}  // namespace tensorkeep
