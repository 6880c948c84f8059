#pragma once

#include "tensorkeep/inference/networks/networks.h"

namespace tensorkeep {

/// What NeMo's exports leave out. It comes from the .nemo archive beside them, or else from sherpa-onnx's metadata.
struct NemoSettings {
  /// As FrontEnd::read() takes them.
  Value features = Value::map();
  /// Without the blank, which is last. Empty if they are not known.
  std::vector<std::string> labels;
  std::optional<std::size_t> label_count;
  std::vector<int> durations;
  int tokens_per_frame = 10;
  /// Neither is there, and the features are only NeMo's usual ones.
  bool is_assumed = false;
};

/// With no space before a punctuation mark.
std::string spaced_as_by_nemo(std::string_view sentence);

bool is_from_nemo(const Networks& networks);

/// Throws Error for a setting of the features that cannot be honoured, and if several archives disagree.
NemoSettings nemo_settings_of(const Networks& networks, FileSystem& fs);

}  // namespace tensorkeep
