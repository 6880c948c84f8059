#pragma once

#include "tensorkeep/inference/networks/networks.h"

namespace tensorkeep {

/// How a recording becomes a model's input.
struct FrontEnd {
  /// "raw", "raw-normalised", "fbank", "athena", "mfcc", "spectrogram" or "whisper".
  std::string name;
  /// The rate is every front end's.
  FbankOptions fbank;
  /// Filter banks get their first and second differences in time, as two more channels.
  bool delta_delta = false;
  /// Longer recordings are decoded in parts, each cut at a quiet moment.
  double segment_seconds = 40;

  bool is_fbank() const { return name == "fbank" || name == "athena"; }

  void read(Settings& settings);
  /// Takes what is still open from the model. Throws Error if nothing names the front end.
  void complete(const Networks& networks, FileSystem& fs);

  /// A row a frame; raw samples are one column.
  Matrix features(std::vector<float> samples, const Runtime& runtime) const;
  /// As a batch of one.
  Tensor input_from(const Matrix& features) const;

  /// Calls `action` with each segment in turn, in bounded memory.
  void for_each_segment(const AudioStream& stream, const std::function<void(std::vector<float>)>& action) const;
};

}  // namespace tensorkeep
