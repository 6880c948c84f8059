#pragma once

#include "tensorkeep/frontend/settings.h"
#include "tensorkeep/inference/networks/network.h"
#include "tensorkeep/inference/networks/runtime.h"
#include "tensorkeep/tasks/average.h"

namespace tensorkeep {

struct NetworkOptions {
  ModelOptions model;
  /// A checkpoint or a run, for a SavedModel, a .meta graph or a Keras model.
  std::string weights;
  /// `best` or `last` average the run that `weights`, or else the model's path, names.
  AverageOptions choice;

  void read(Settings& settings);
  bool changes_weights() const { return !weights.empty() || choice.best || choice.last; }
};

/// What a MODEL holds: `whole`, or else a decoder, with the other parts where it has them.
struct Networks {
  std::shared_ptr<Network> whole;
  std::shared_ptr<Network> encoder;
  std::shared_ptr<Network> decoder;
  /// Optimum's decoder for the steps after the first.
  std::shared_ptr<Network> cached_decoder;
  std::shared_ptr<Network> ctc;

  std::string path;
  /// Where files such as a vocabulary lie.
  std::string folder;
  /// Hugging Face's config.json, with generation_config.json over it; else null.
  Value config;
  /// Keras 2's CTC loss takes the last class for the blank. Keras 3's takes the first, but many keep to the last.
  bool is_keras_2 = false;

  /// The part that takes the input. Throws Error for a decoder without an encoder.
  Network& first() const;

  /// The first of these files that the folder has, or empty.
  std::string find_file(FileSystem& fs, Names names) const;
};

/// Opens a folder from Optimum; a folder with encoder.pb, decoder.pb and perhaps ctc.pb; a SavedModel with signatures
/// of those names, or with one; or any single model. A Keras model loses its CTC loss head.
Networks open_networks(const std::string& path, const NetworkOptions& options, const Runtime& runtime,
                       const Context& context);

/// The JSON file at `path`. Errors name it.
Value read_description(FileSystem& fs, const std::string& path);

/// From `path`, or else from the model's folder.
std::shared_ptr<const Tokenizer> open_tokenizer(const Networks& networks, std::string path, const Runtime& runtime,
                                                FileSystem& fs);

}  // namespace tensorkeep
