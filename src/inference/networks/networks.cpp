#include "tensorkeep/inference/networks/networks.h"

#include <filesystem>

#include "containers/json.h"
#include "formats/keras/keras.h"
#include "formats/tf/checkpoint.h"
#include "frontend/options.h"
#include "graph/freezer.h"
#include "io/paths.h"
#include "tensorkeep/tasks/freeze.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {
namespace {

class Opener {
 public:
  Opener(const std::string& path, const NetworkOptions& options, const Runtime& runtime, const Context& context)
      : options_(options),
        runtime_(runtime),
        context_(context),
        fs_(*context.fs),
        found_{.path = path, .folder = fs_.is_directory(path) ? path : folder_of(path)} {}
  Opener(const Opener&) = delete;
  Opener& operator=(const Opener&) = delete;
  ~Opener() {
    std::error_code ignored;
    std::filesystem::remove_all(scratch_, ignored);
  }

  Networks open_all() {
    if (!open_files()) {
      const Checkpoint model = open(found_.path, options_.changes_weights() ? Context{{}, context_.fs} : context_);
      if (model.origin_as<tf::CheckpointOrigin>()) {
        open_tensorflow();
      } else if (model.origin_as<keras::KerasOrigin>()) {
        open_keras(model);
      } else {
        found_.whole = load_fixed(model.path);
      }
    }
    for (const char* name : {"config.json", "generation_config.json"}) {
      const std::string file = found_.find_file(fs_, {name});
      const Value more = file.empty() ? Value() : read_description(fs_, file);
      if (found_.config.is_null() && !more["model_type"].is_null()) found_.config = Value::map();
      for (const auto& [key, value] : found_.config.is_null() ? std::vector<Value::Entry>() : more.entries())
        found_.config.set(key.str(), value);
    }
    return std::move(found_);
  }

 private:
  std::shared_ptr<Network> load(const std::string& path, const ModelOptions& options,
                                const std::string& part = "") const {
    if (!runtime_.load_model) fail("the runtime cannot load models");
    return std::make_shared<Network>(runtime_.load_model(path, options),
                                     part.empty() ? found_.path : text("{}, {}", found_.path, part));
  }

  std::shared_ptr<Network> load_fixed(const std::string& path) const {
    if (options_.changes_weights())
      fail(
          "{}: other weights can be given only to a SavedModel, a .meta graph or a Keras model\n  hint: average the "
          "run, and export that; or, with a config, pass --own-weights",
          found_.path);
    return load(path, options_.model, path == found_.path ? "" : base_name(path));
  }

  std::shared_ptr<Network> load_part(Names names) const {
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

  /// In a folder that only this user can read.
  std::string scratch(const std::string& name) {
    if (scratch_.empty()) {
      std::string pattern = std::filesystem::temp_directory_path() / "tensorkeep-XXXXXX";
      if (!mkdtemp(pattern.data())) throw IoError(pattern + ": cannot create the folder", errno);
      scratch_ = pattern;
    }
    return join_path(scratch_, name);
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
      freeze(found_.path, path = scratch("model"), freezing, context_);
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
      Checkpoint weights = options_.choice.best || options_.choice.last
                               ? note_inputs(averaged({run}, options_.choice, context_), context_)
                               : open_edited(run, {.part = options_.choice.edits.part}, context_);
      if (!weights.origin || weights.origin->describe()["layers"].is_null())
        edits.architecture = save(model, scratch("architecture.json"), {}, quiet);
      model = std::move(weights);
    }
    // Keras reads a file by its name.
    const bool is_archive =
        std::ranges::any_of(model.tensors, [](const Tensor& tensor) { return contains(tensor.name, "/vars/"); });
    if (!options_.changes_weights() && extension_of(found_.path) != ".json" && model.description == "Keras weights")
      fail("{}: it holds only weights\n  hint: give the model's JSON file as MODEL", found_.path);
    found_.whole = load(
        save(restructure(std::move(model), edits, quiet), scratch(is_archive ? "model.keras" : "model.h5"), {}, quiet),
        options_.model);
    found_.is_keras_2 = !facts["keras_version"].str_or("").starts_with('3');
  }

  const NetworkOptions& options_;
  const Runtime& runtime_;
  const Context& context_;
  FileSystem& fs_;
  Networks found_;
  std::string scratch_;
};

}  // namespace

void NetworkOptions::read(Settings& settings) {
  model = model_options_from(settings);
  settings.read("weights", weights);
  choice = choice_from(settings);
}

Network& Networks::first() const {
  if (!whole && !encoder) fail("{}: it has a decoder, but no encoder", path);
  return whole ? *whole : *encoder;
}

Value read_description(FileSystem& fs, const std::string& path) {
  return with_context(path, [&] { return parse_json(fs.read(path)); });
}

std::string Networks::find_file(FileSystem& fs, Names names) const {
  for (const std::string_view name : names) {
    if (fs.is_file(join_path(folder, name))) return join_path(folder, name);
  }
  return "";
}

Networks open_networks(const std::string& path, const NetworkOptions& options, const Runtime& runtime,
                       const Context& context) {
  return Opener(path, options, runtime, context).open_all();
}

std::shared_ptr<const Tokenizer> open_tokenizer(const Networks& networks, std::string path, const Runtime& runtime,
                                                FileSystem& fs) {
  if (path.empty())
    path =
        networks.find_file(fs, networks.config.is_null() ? Names{"tokenizer.json", "vocab", "vocab.txt", "vocab.json"}
                                                         : Names{"tokenizer.json", "spiece.model"});
  if (path.empty()) fail("{}: no tokenizer or vocabulary lies with it\n  hint: give --vocab", networks.path);
  const bool is_ours = !base_name(path).ends_with("tokenizer.json") && extension_of(path) != ".model";
  if (is_ours) return std::make_shared<Vocabulary>(Vocabulary::read(fs, path));
  if (!runtime.load_tokenizer) fail("{}: the runtime cannot load tokenizers", path);
  return runtime.load_tokenizer(path);
}

}  // namespace tensorkeep
