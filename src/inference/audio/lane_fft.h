#pragma once

#include <complex>
#include <cstddef>
#include <vector>

namespace tensorkeep {

/// Transforms many signals at once, one in each SIMD lane, which is several times as fast as one after another.
/// Element i of signal j is at [i * kLanes + j].
class LaneFft {
 public:
  static constexpr std::size_t kLanes = 16;

  explicit LaneFft(std::size_t size);

  /// In place, and unscaled. With the two parts exchanged, it is the inverse transform.
  void transform(std::vector<float>& real, std::vector<float>& imaginary);

 private:
  std::vector<std::complex<float>> roots_;
  std::vector<float> spare_real_;
  std::vector<float> spare_imaginary_;
};

}  // namespace tensorkeep
