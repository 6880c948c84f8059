#pragma once

#include "tensorkeep/frontend/settings.h"
#include "tensorkeep/inference/audio/griffin_lim.h"
#include "tensorkeep/inference/speech/cmvn.h"

namespace tensorkeep {

/// Says what a spectrogram's numbers mean, and turns it into sound. docs/generation.md gives each kind's defaults.
struct Vocoder {
  /// "mel", "linear", "athena" or "tacotron".
  std::string kind;
  int rate = 22050;
  Framing framing;
  double low_hz = 0;
  /// 0 is half the rate.
  double high_hz = 0;
  int iterations = 60;
  std::string cmvn;

  /// Sets the kind's defaults, and then what the settings change.
  void read(Settings& settings);

  /// Takes a row a frame.
  std::vector<float> samples(Matrix spectrogram, const std::string& speaker, FileSystem& fs) const;
};

}  // namespace tensorkeep
