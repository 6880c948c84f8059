#pragma once

#include "tensorkeep/inference/audio/fbank_options.h"
#include "tensorkeep/inference/networks/networks.h"

namespace tensorkeep {

/// How a recording becomes a model's input.
struct FrontEnd {
  /// One of names().
  std::string name;
  /// The rate is every front end's.
  FbankOptions fbank;
  /// Each recording keeps its own rate, as in Athena, and `fbank.rate` is only the usual one.
  bool at_own_rate = false;
  /// NeMo's: each bin gets a mean of 0 and a deviation of 1 over the recording.
  bool normalises = true;
  /// NeMo's. 0 is the power of two that holds the window.
  std::size_t fft_size = 0;
  /// Filter banks get their first and second differences in time, as two more channels.
  bool delta_delta = false;
  /// Longer recordings are decoded in parts, each cut at a quiet moment.
  double segment_seconds = 40;

  static const std::vector<std::string>& names();
  /// Whether they are Kaldi's filter banks.
  bool is_fbank() const { return name == "fbank" || name == "athena" || name == "icefall"; }
  /// Of input_from().
  std::size_t time_axis() const { return name == "nemo" || name == "whisper" ? 2 : 1; }

  void read(Settings& settings);
  /// Takes what is still open from the model. Throws Error if nothing names the front end.
  void complete(const Networks& networks, FileSystem& fs);

  /// A row a frame; raw samples are one column.
  Matrix features(std::vector<float> samples) const;
  /// As a batch of one.
  Tensor input_from(const Matrix& features) const;

  /// Calls `action` with each segment in turn, in bounded memory.
  void for_each_segment(const AudioStream& stream, const std::function<void(std::vector<float>)>& action) const;

  /// The settings that read() was given. They go before what a model says.
  Value given;
};

}  // namespace tensorkeep
