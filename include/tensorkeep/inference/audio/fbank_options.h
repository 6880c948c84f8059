#pragma once

#include <cstddef>

namespace tensorkeep {

struct FbankOptions {
  int rate = 16000;
  std::size_t bins = 0;
  double window_ms = 25;
  double hop_ms = 10;
  double low_hz = 20;
  /// 0 is half the rate, and less counts down from there.
  double high_hz = 0;
  /// Kaldi's. Without it, frames are centred on the hops, and the ends are mirrored.
  bool snip_edges = true;

  double highest_hz() const { return high_hz > 0 ? high_hz : rate / 2.0 + high_hz; }
  /// Rounded down, as in Kaldi and NeMo.
  std::size_t samples_in(double ms) const { return static_cast<std::size_t>(ms * rate / 1000 + 1e-6); }
};

}  // namespace tensorkeep
