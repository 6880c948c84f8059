#pragma once

#include "tensorkeep/frontend/settings.h"
#include "tensorkeep/inference/networks/network.h"
#include "tensorkeep/inference/networks/runtime.h"
#include "tensorkeep/tasks/average.h"

namespace tensorkeep {

struct NetworkOptions {
  ModelOptions model;
  /// A checkpoint or a run, for a Hugging Face folder, a SavedModel, a .meta graph or a Keras model.
  std::string weights;
  /// `best` or `last` average the run that `weights`, or else the model's path, names.
  AverageOptions choice;
  /// Inputs by name, each with a role or a value.
  std::vector<std::pair<std::string, Value>> feed;
  /// Networks that are loaded already. The model's path then only says where its side files are, and may be empty.
  ModelParts given;

  void read(Settings& settings);
  bool averages() const { return choice.best || choice.last; }
  bool changes_weights() const { return !weights.empty() || averages(); }
};

/// What a MODEL holds: `whole`, or else a decoder, with the other parts where it has them.
struct Networks {
  std::shared_ptr<Network> whole;
  std::shared_ptr<Network> encoder;
  std::shared_ptr<Network> decoder;
  /// Optimum's decoder for the steps after the first.
  std::shared_ptr<Network> cached_decoder;
  std::shared_ptr<Network> ctc;
  /// A transducer's. NeMo exports it with the decoder inside, and there is then no other.
  std::shared_ptr<Network> joiner;

  std::string path;
  /// Where files such as a vocabulary lie.
  std::string folder;
  /// If there are any, they are looked through in turn instead: scripts often save the tokenizer once, beside the
  /// checkpoints.
  std::vector<std::string> side_folders;
  /// Whether the first network takes samples, though its folder describes other features.
  bool computes_features = false;
  /// Hugging Face's config.json, with generation_config.json over it; else null.
  Value config;
  /// Keras 2's CTC loss takes the last class for the blank. Keras 3's takes the first, but many keep to the last.
  bool is_keras_2 = false;

  /// The part that takes the input. Throws Error for a decoder without an encoder.
  Network& first() const;

  /// The first of these files that the nearest folder has, or empty.
  std::string find_file(FileSystem& fs, Names names) const;
};

/// Opens a Hugging Face folder or run; a folder from Optimum; a transducer's ONNX files; a folder with encoder.pb,
/// decoder.pb and perhaps ctc.pb; a SavedModel with signatures of those names, or with one; or any single model.
/// A Keras model loses its CTC loss head.
Networks open_networks(const std::string& path, const NetworkOptions& options, const Runtime& runtime,
                       const Context& context);

/// The JSON file at `path`. Errors name it.
Value read_description(FileSystem& fs, const std::string& path);

/// The file in which a Hugging Face folder describes its feature extractor, or empty.
std::string extractor_file_of(const Networks& networks, FileSystem& fs);
/// What that says of it, or null.
Value extractor_in(const Networks& networks, FileSystem& fs);

/// From `path`, or else from the model's folder.
std::shared_ptr<const Tokenizer> open_tokenizer(const Networks& networks, std::string path, const Runtime& runtime,
                                                FileSystem& fs);

}  // namespace tensorkeep
