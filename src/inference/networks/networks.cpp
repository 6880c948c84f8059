#include "tensorkeep/inference/networks/networks.h"

#include "containers/json.h"
#include "formats/keras/keras.h"
#include "formats/tf/checkpoint.h"
#include "frontend/options.h"
#include "graph/freezer.h"
#include "inference/networks/feeds.h"
#include "inference/networks/pretrained.h"
#include "inference/networks/private_folder.h"
#include "inference/networks/transducer_files.h"
#include "io/paths.h"
#include "tensorkeep/tasks/freeze.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {
namespace {

/// Null unless it is Hugging Face's.
Value configuration_in(const std::string& folder, FileSystem& fs) {
  const auto read = [&](const char* name) {
    return !folder.empty() && fs.is_file(join_path(folder, name)) ? read_description(fs, join_path(folder, name))
                                                                  : Value();
  };
  Value model = read("config.json");
  if (model["model_type"].is_null()) return {};
  const Value generation = read("generation_config.json");
  // Older models have these in both files, and Transformers reads only the second.
  for (const char* name :
       {"suppress_tokens", "begin_suppress_tokens", "max_length", "min_length", "num_beams", "length_penalty",
        "do_sample", "no_repeat_ngram_size", "repetition_penalty", "bad_words_ids"}) {
    if (!generation.is_null()) model.erase(name);
  }
  for (const auto& [key, value] : generation.entries()) {
    if (!value.is_null()) model.set(key.str(), value);
  }
  return model;
}

class Opener {
 public:
  Opener(const std::string& path, const NetworkOptions& options, const Runtime& runtime, const Context& context)
      : options_(options),
        runtime_(runtime),
        context_(context),
        fs_(*context.fs),
        feeds_(options.feed),
        found_{.path = path, .folder = path.empty() || fs_.is_directory(path) ? path : folder_of(path)} {}

  Networks open_all() {
    if (!options_.given.empty()) {
      if (options_.changes_weights())
        fail("a model that is loaded already keeps its weights\n  hint: tk.restore gives it others");
      found_.path = "the model";
      adopt(options_.given);
      found_.computes_features = has_foreign_extractor(found_, fs_);
    } else if (!open_transducer() && !open_files() &&
               !adopt(open_pretrained(found_, scratch_, options_, runtime_, context_))) {
      open_checkpoint();
    }
    feeds_.require_all_used();
    found_.config = configuration_in(found_.folder, fs_);
    return std::move(found_);
  }

 private:
  std::shared_ptr<Network> load(const std::string& path, const ModelOptions& options, const std::string& part = "") {
    if (!runtime_.load_model) fail("the runtime cannot load models");
    return network_of(runtime_.load_model(path, options), part);
  }

  std::shared_ptr<Network> network_of(std::shared_ptr<Model> model, const std::string& part) {
    return std::make_shared<Network>(feeds_.apply_to(std::move(model)),
                                     part.empty() ? found_.path : text("{}, {}", found_.path, part));
  }

  /// False if there are none.
  bool adopt(const ModelParts& parts) {
    const std::map<std::string, std::shared_ptr<Network>*> places{
        {"whole", &found_.whole},     {"encoder", &found_.encoder}, {"cached_decoder", &found_.cached_decoder},
        {"decoder", &found_.decoder}, {"ctc", &found_.ctc},         {"joiner", &found_.joiner}};
    for (const auto& [name, model] : parts) {
      if (!places.contains(name)) fail("a model's parts are encoder, decoder, ctc and joiner, not {}", quote(name));
      *places.at(name) = network_of(model, name == "whole" ? "" : name);
    }
    if (!parts.empty() && !found_.whole && !found_.decoder && !found_.joiner)
      fail("a model in parts needs a decoder or a joiner\n  hint: give one network as it is, not in a dict");
    return !parts.empty();
  }

  bool open_transducer() {
    const std::optional<TransducerFiles> files = find_transducer(fs_, found_.path);
    if (!files) return false;
    found_.encoder = load_fixed(files->encoder);
    // These run too briefly to share a run among threads. Each recording's search has its own instead.
    const auto load_small = [&](const std::string& path) {
      ModelOptions alone = options_.model;
      alone.threads = 1;
      std::shared_ptr<Network> network = load(path, alone, base_name(path));
      if (options_.model.threads != 1) network->allow_runs_side_by_side();
      return network;
    };
    if (!files->decoder.empty()) found_.decoder = load_small(files->decoder);
    found_.joiner = load_small(files->joiner);
    return true;
  }

  void open_checkpoint() {
    const Checkpoint model =
        keras::as_model(open(found_.path, options_.changes_weights() ? context_.without_notes() : context_));
    if (model.origin_as<tf::CheckpointOrigin>()) {
      open_tensorflow();
    } else if (model.origin_as<keras::KerasOrigin>()) {
      open_keras(model);
    } else {
      found_.whole = load_fixed(model.path);
    }
  }

  std::shared_ptr<Network> load_fixed(const std::string& path) {
    if (options_.changes_weights())
      fail(
          "{}: other weights can be given only to a Hugging Face folder, a SavedModel, a .meta graph or a Keras "
          "model\n  hint: average the run, and export that; or, with a config, pass --own-weights",
          found_.path);
    return load(path, options_.model, path == found_.path ? "" : base_name(path));
  }

  std::shared_ptr<Network> load_part(Names names) {
    for (const std::string_view name : names) {
      for (const std::string& file :
           {join_path(found_.folder, name), join_path(found_.folder, text("onnx/{}", name))}) {
        if (fs_.is_file(file)) return load_fixed(file);
      }
    }
    return nullptr;
  }

  bool open_files() {
    if (extension_of(found_.path) == ".onnx" && fs_.is_file(found_.path)) found_.whole = load_fixed(found_.path);
    if (!fs_.is_directory(found_.path)) return found_.whole != nullptr;
    found_.encoder = load_part({"encoder_model.onnx", "encoder.pb", "encoder.onnx"});
    found_.cached_decoder = load_part({"decoder_with_past_model.onnx"});
    found_.decoder = load_part({found_.cached_decoder ? "decoder_model.onnx" : "decoder_model_merged.onnx",
                                "decoder_model_merged.onnx", "decoder_model.onnx", "decoder.pb", "decoder.onnx"});
    found_.ctc = load_part({"ctc.pb", "ctc.onnx"});
    if (!found_.decoder) found_.whole = load_part({"model.onnx"});
    return found_.whole || found_.decoder;
  }

  void open_tensorflow() {
    const GraphLocation location = locate_graph(found_.path, {{}, context_.fs});
    std::vector<std::string> signatures;
    for (const tf::Ends& ends : tf::signatures_of(tf::GraphFile::open(fs_, location.graph).meta_graph))
      signatures.push_back(ends.name);
    std::string path = found_.path;
    ModelOptions how = options_.model;
    if (options_.changes_weights()) {
      FreezeOptions freezing{.weights = options_.weights, .choice = options_.choice, .saved_model = true};
      if (signatures.empty() && how.outputs.empty() && location.likely_outputs.size() == 1)
        how.outputs = location.likely_outputs;
      if (!how.outputs.empty()) freezing.graphs.push_back({"", {}, std::exchange(how.outputs, {})});
      freeze(found_.path, path = scratch_.path_of("model"), freezing, context_);
    }
    const auto part = [&](const char* name) {
      ModelOptions one = how;
      one.signature = name;
      return how.signature.empty() && std::ranges::count(signatures, name) > 0 ? load(path, one, name) : nullptr;
    };
    found_.decoder = part("decoder");
    if (found_.decoder) {
      found_.encoder = part("encoder");
      found_.ctc = part("ctc");
    } else {
      found_.whole = load(path, how);
    }
  }

  void open_keras(Checkpoint model) {
    const Context quiet{{context_.on_progress}, context_.fs};
    const Value facts = model.origin->describe();
    Edits edits{.trim_ctc = !facts["lambda_layers"].items().empty() ||
                            std::ranges::any_of(facts["layers"].items(), [](const Value& layer) {
                              return layer["inputs"].items().size() > 1 &&
                                     mentions(layer["name"].str() + layer["class"].str(), {"ctc"});
                            })};
    if (options_.changes_weights()) {
      const std::string run = options_.weights.empty() ? found_.path : options_.weights;
      Checkpoint weights = options_.averages() ? note_inputs(averaged({run}, options_.choice, context_), context_)
                                               : open_edited(run, {.part = options_.choice.edits.part}, context_);
      weights = keras::as_model(std::move(weights));
      if (!weights.origin || weights.origin->describe()["layers"].is_null())
        edits.architecture = save(model, scratch_.path_of("architecture.json"), {}, quiet);
      model = std::move(weights);
    }
    // Keras reads a file by its name.
    const bool is_archive =
        std::ranges::any_of(model.tensors, [](const Tensor& tensor) { return contains(tensor.name, "/vars/"); });
    if (!options_.changes_weights() && extension_of(found_.path) != ".json" && model.description == "Keras weights")
      fail("{}: it holds only weights\n  hint: give the model's JSON file as MODEL", found_.path);
    found_.whole = load(save(restructure(std::move(model), edits, quiet),
                             scratch_.path_of(is_archive ? "model.keras" : "model.h5"), {}, quiet),
                        options_.model);
    found_.is_keras_2 = !facts["keras_version"].str_or("").starts_with('3');
  }

  const NetworkOptions& options_;
  const Runtime& runtime_;
  const Context& context_;
  FileSystem& fs_;
  Feeds feeds_;
  Networks found_;
  PrivateFolder scratch_;
};

}  // namespace

void NetworkOptions::read(Settings& settings) {
  model = model_options_from(settings);
  settings.read("weights", weights);
  choice = choice_from(settings);
  feed = pairs_from(settings, "feed", "NAME=ROLE or NAME=VALUE");
}

Network& Networks::first() const {
  if (!whole && !encoder) fail("{}: it has a decoder, but no encoder", path);
  return whole ? *whole : *encoder;
}

Value read_description(FileSystem& fs, const std::string& path) {
  return with_context(path, [&] { return parse_json(fs.read(path)); });
}

std::string Networks::find_file(FileSystem& fs, Names names) const {
  for (const std::string& one : side_folders.empty() ? std::vector{folder} : side_folders) {
    for (const std::string_view name : names) {
      if (!one.empty() && fs.is_file(join_path(one, name))) return join_path(one, name);
    }
  }
  return "";
}

std::string extractor_file_of(const Networks& networks, FileSystem& fs) {
  return networks.find_file(fs, {"preprocessor_config.json", "processor_config.json"});
}

Value extractor_in(const Networks& networks, FileSystem& fs) {
  const std::string file = extractor_file_of(networks, fs);
  if (file.empty()) return {};
  const Value whole = read_description(fs, file);
  return whole["feature_extractor"].is_null() ? whole : whole["feature_extractor"];
}

Networks open_networks(const std::string& path, const NetworkOptions& options, const Runtime& runtime,
                       const Context& context) {
  return Opener(path, options, runtime, context).open_all();
}

std::shared_ptr<const Tokenizer> open_tokenizer(const Networks& networks, std::string path, const Runtime& runtime,
                                                FileSystem& fs) {
  if (path.empty())
    path = networks.find_file(fs, networks.config.is_null()
                                      ? Names{"tokenizer.json", "vocab", "vocab.txt", "vocab.json"}
                                      : Names{"tokenizer.json", "spiece.model", "tokenizer_config.json"});
  if (path.empty()) fail("{}: no tokenizer or vocabulary lies with it\n  hint: give --vocab", networks.path);
  if (fs.is_directory(path))
    return open_tokenizer({.path = path, .folder = path, .config = Value::map()}, "", runtime, fs);
  const bool is_ours = !base_name(path).ends_with("tokenizer.json") && base_name(path) != "tokenizer_config.json" &&
                       extension_of(path) != ".model";
  if (is_ours) return std::make_shared<Vocabulary>(Vocabulary::read(fs, path));
  if (!runtime.load_tokenizer) fail("{}: the runtime cannot load tokenizers", path);
  return runtime.load_tokenizer(path);
}

}  // namespace tensorkeep
