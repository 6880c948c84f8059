#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensorkeep/core/matrix.h"
#include "tensorkeep/core/model.h"
#include "tensorkeep/search/language_model.h"
#include "tensorkeep/search/vocabulary.h"

namespace tensorkeep {

/// Gives the next samples of a recording, mono and between -1 and 1; none at its end.
using AudioStream = std::function<std::vector<float>()>;

/// What the field's own packages do for us. Python supplies all of it; a C++ program, the parts that it needs.
/// The functions are called from several threads at once.
struct Runtime {
  ModelLoader load_model;
  /// Resampled to `rate`. Throws Error for a file that cannot be read, as does the stream.
  std::function<AudioStream(const std::string& path, int rate)> open_audio;
  /// From a tokenizer.json, a SentencePiece model, or the files beside a tokenizer_config.json.
  std::function<std::shared_ptr<const Tokenizer>(const std::string& path)> load_tokenizer;
  std::function<std::shared_ptr<const LanguageModel>(const std::string& path)> load_kenlm;
  /// A recording's own rate.
  std::function<int(const std::string& path)> audio_rate;
  /// open_audio() from `start` to `end`, in seconds. `end` may be infinite.
  std::function<AudioStream(const std::string& path, int rate, double start, double end)> open_audio_part;
  /// The networks of a Hugging Face folder, with the ports of Optimum's exports. If `extractor` names a folder, the
  /// first takes samples, and computes the features that are described there.
  std::function<ModelParts(const std::string& folder, const std::string& extractor, const ModelOptions&)>
      load_pretrained;
};

}  // namespace tensorkeep
