#include <set>

#include "containers/json.h"
#include "conventions/file_names.h"
#include "core/limits.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "formats/keras/layers.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace keras {
namespace {

bool is_architecture(const Value& json) {
  return json["class_name"].is(Value::Kind::kString) && json["config"].has_node();
}

Checkpoint from_nodes(const std::shared_ptr<KerasOrigin>& origin, bool checksummed) {
  Checkpoint checkpoint{.origin = origin};
  if (origin->nodes.empty()) damaged("it lists no weights");
  Hdf5Node& root = origin->nodes.front();
  if (origin->find("model_weights")) origin->weights_root = "model_weights";
  if (!origin->names_in(origin->weights_root, "layer_names").empty()) {
    origin->filing = Filing::kByName;
  } else if (std::ranges::any_of(origin->nodes, [](const Hdf5Node& node) { return base_name(node.path) == "vars"; })) {
    origin->filing = Filing::kByPosition;
  }
  if (const std::string json = root.text_of("model_config"); !json.empty()) origin->config = parse_json(json);
  origin->config_belongs = !origin->config.is_null();
  if (origin->version.empty()) origin->version = root.text_of("keras_version");
  if (const std::string json = root.text_of(kMetadataAttribute); !json.empty()) metadata_from_json(json, checkpoint);
  root.erase(kMetadataAttribute);
  checkpoint.description = origin->config_belongs ? "Keras model" : "Keras weights";
  if (origin->filing == Filing::kNone) checkpoint.description = "HDF5";
  for (const Hdf5Node& node : origin->nodes) {
    if (!node.dataset) continue;
    Tensor tensor{.name = node.path,
                  .dtype = node.dataset->dtype,
                  .shape = node.dataset->shape,
                  .source = node.data,
                  .checksummed = checksummed};
    tensor.role = role_of(node);
    // Keras 3 files a quantised layer's codes and scales alike, as "vars/0" and "vars/1".
    tensor.encoded = origin->filing == Filing::kByPosition && tensor.shape.size() >= 2 &&
                     (tensor.dtype == DType::kInt8 || tensor.dtype == DType::kUInt8);
    if (tensor.dtype == DType::kString) tensor.strings = [strings = node.dataset->strings] { return strings; };
    checkpoint.tensors.push_back(std::move(tensor));
  }
  return checkpoint;
}

Checkpoint read_hdf5_file(const SourcePtr& file) {
  auto origin = std::make_shared<KerasOrigin>();
  origin->nodes = read_hdf5(file, file, 0);
  return from_nodes(origin, false);
}

Checkpoint read_archive(const Input& input, const ZipReader& zip) {
  const ZipReader::Member& weights = zip.at("model.weights.h5");
  const SourcePtr content = zip.open(weights);
  auto origin = std::make_shared<KerasOrigin>();
  origin->nodes = read_hdf5(content, weights.is_stored() ? input.file : nullptr, zip.data_offset(weights));
  for (const ZipReader::Member& member : zip.members()) {
    if (&member == &weights) continue;
    const auto json = [&] {
      return with_context(member.name, [&] { return parse_json(read_all(*zip.open(member), limits::kHeaderBytes)); });
    };
    if (member.name == "metadata.json") origin->version = json()["keras_version"].str_or("");
    if (member.name == "config.json") {
      origin->config = json();
    } else {
      origin->other_members.emplace_back(member.name, zip.open(member));
    }
  }
  return from_nodes(origin, zip.has_checksums());
}

/// `save(zipped=False)`, which the Hugging Face Hub uses, leaves an archive's members in a folder.
/// Gives its "config.json", and null for any other weights.
Value config_of_unzipped_archive(const Input& input) {
  const std::string folder = folder_of(input.path);
  const std::string path = join_path(folder, "config.json");
  if (base_name(input.path) != "model.weights.h5" || !input.fs.is_file(join_path(folder, "metadata.json")) ||
      !input.fs.is_file(path))
    return {};
  const Value config = with_context(path, [&] { return Value(Input(input.fs, path).json()); });
  // KerasHub's presets have the same names, but their weights need not be all that their configuration builds.
  return is_architecture(config) && !config["module"].str_or("").starts_with("keras_") ? config : Value();
}

void add_unzipped_members(const Input& input, const std::string& name, int depth, KerasOrigin& origin,
                          Checkpoint& parts) {
  const std::string path = join_path(folder_of(input.path), name);
  if (input.fs.is_file(path)) origin.other_members.emplace_back(name, input.open_part(name, parts));
  if (!input.fs.is_directory(path) || input.fs.is_link(path) || depth > limits::kNesting) return;
  for (const std::string& inner : input.fs.list(path))
    add_unzipped_members(input, join_path(name, inner), depth + 1, origin, parts);
}

Checkpoint read_unzipped_archive(const Input& input, const Value& config) {
  auto origin = std::make_shared<KerasOrigin>();
  origin->nodes = read_hdf5(input.file, input.file, 0);
  origin->config = config;
  origin->unzipped_config = transform(config, [](const Value&, const std::string&) { return std::nullopt; });
  const std::string metadata = join_path(folder_of(input.path), "metadata.json");
  origin->version =
      with_context(metadata, [&] { return parse_json(input.fs.read(metadata)); })["keras_version"].str_or("");
  // They stay side files of the folder, and so are not counted among its own.
  Checkpoint side_files;
  for (const char* name : {"metadata.json", "assets"}) add_unzipped_members(input, name, 0, *origin, side_files);
  return from_nodes(origin, false);
}

Checkpoint read_shards(const Input& input) {
  std::set<std::string> files;
  for (const auto& [group, listed] : input.json()["weight_map"].entries()) {
    for (const Value& file : listed.is_sequence() ? listed.items() : std::vector{listed}) files.insert(file.str());
  }
  Checkpoint parts;
  auto origin = std::make_shared<KerasOrigin>();
  std::set<std::string> groups;
  for (const std::string& name : files) {
    const SourcePtr file = input.open_part(name, parts);
    for (Hdf5Node& node : with_context(name, [&] { return read_hdf5(file, file, 0); })) {
      if (node.dataset || groups.insert(node.path).second) origin->nodes.push_back(std::move(node));
    }
  }
  Checkpoint checkpoint = from_nodes(origin, false);
  checkpoint.files = parts.files;
  return checkpoint;
}

bool lists_keras_shards(const Value& json) {
  const Value& map = json["weight_map"];
  if (!map.is(Value::Kind::kMap) || map.entries().empty()) return false;
  const Value& first = map.entries()[0].second;
  return first.is_sequence() || first.str_or("").ends_with(".h5");
}

bool is_shared(const Value& config, const std::string& layer) {
  int uses = 0;
  visit(config,
        [&](const Value& value, const std::string&) { return uses += value["config"]["name"] == Value(layer), true; });
  return uses > 1;
}

void check_weights_fit(const KerasOrigin& origin, const LayerGraph& graph) {
  static const Pattern kHasWeights(
      R"(Dense$|\w*Conv\w*[123]D|Embedding$|LSTM$|GRU$|Bidirectional$|BatchNormalization$)");
  for (const Layer& layer : graph.layers) {
    if (layer.is_model()) check_weights_fit(origin, LayerGraph(origin, layer));
    // Keras 3 files a layer that several models share under the first of them only.
    if (layer.weights.empty() && kHasWeights.match(layer.class_name) && !is_shared(origin.config, layer.name)) {
      fail<MismatchError>("there are no weights for the layer {}", quote(layer.name));
    }
    const Value& width = layer.config()[layer.class_name == "Dense" ? "units" : "filters"];
    const Hdf5Node* kernel = layer.weights.empty() ? nullptr : origin.find(layer.weights[0]);
    if (!width.is(Value::Kind::kInt) || !kernel || !kernel->dataset ||
        (layer.class_name != "Dense" && !layer.class_name.starts_with("Conv2D")))
      continue;
    if (std::ranges::count(kernel->dataset->shape, width.integer()) == 0) {
      fail<MismatchError>("the layer {} has {} outputs, but its kernel has the shape {}", quote(layer.name),
                          width.integer(), to_string(kernel->dataset->shape));
    }
  }
}

Checkpoint attach(Checkpoint weights, const Value& config, bool belongs) {
  const auto* found = weights.origin_as<KerasOrigin>();
  if (!found || found->filing == Filing::kNone) fail<MismatchError>("these are not Keras weights");
  auto origin = std::make_shared<KerasOrigin>(*found);
  origin->config = config;
  origin->config_belongs = belongs;
  if (origin->version.empty()) origin->version = config["keras_version"].str_or("");
  check_weights_fit(*origin, LayerGraph(*origin));
  if (belongs) weights.description = "Keras architecture and weights";
  weights.origin = std::move(origin);
  return weights;
}

/// The files beside `path` with one of these extensions that may be its other half: those of the same stem, else all.
std::vector<std::string> neighbours(const Input& input, std::initializer_list<std::string_view> extensions) {
  static const Pattern kStem(R"((.*?)([._-](weights|arch|architecture|config))?\.\w+$)");
  const auto stem_of = [](const std::string& name) {
    const auto parts = kStem.match(name);
    return parts ? std::string((*parts)[1]) : name;
  };
  std::vector<std::string> all;
  std::vector<std::string> namesakes;
  for (const std::string& name : input.fs.list(folder_of(input.path))) {
    if (std::ranges::count(extensions, extension_of(name)) == 0) continue;
    all.push_back(name);
    if (stem_of(name) == stem_of(base_name(input.path))) namesakes.push_back(name);
  }
  return namesakes.empty() ? all : namesakes;
}

Checkpoint read_weights_beside(const Input& input) {
  std::vector<std::string> names = neighbours(input, {".h5", ".hdf5"});
  // "model.h5" may be the whole model that "model_weights.h5" was split from.
  if (names.size() == 2) std::erase_if(names, [](const std::string& name) { return !contains(name, "weights"); });
  if (names.size() != 1) {
    fail(
        "this is a Keras architecture, and it is not clear which file holds its weights\n  hint: open the weights, and "
        "name this file with --architecture");
  }
  Checkpoint parts;
  const SourcePtr file = input.open_part(names[0], parts);
  Checkpoint model = with_context(names[0], [&] { return attach(read_hdf5_file(file), input.json(), true); });
  model.files = parts.files;
  return model;
}

/// Weights come with the architecture that lies beside them, if there is just one and it fits.
Checkpoint with_architecture_beside(const Input& input, Checkpoint weights) {
  if (weights.description != "Keras weights") return weights;
  const std::vector<std::string> names = neighbours(input, {".json"});
  if (names.size() != 1) return weights;
  try {
    const Value json = Input(input.fs, join_path(folder_of(input.path), names[0])).json();
    return is_architecture(json) ? attach(weights, json, false) : weights;
  } catch (const Error&) {
    return weights;
  }
}

std::optional<Checkpoint> read(const Input& input) {
  if (looks_like_hdf5(input.head)) {
    const Value config = config_of_unzipped_archive(input);
    if (!config.is_null()) return read_unzipped_archive(input, config);
    return with_architecture_beside(input, read_hdf5_file(input.file));
  }
  if (input.zip() && input.zip()->find("model.weights.h5")) return read_archive(input, *input.zip());
  if (lists_keras_shards(input.json())) return read_shards(input);
  if (is_architecture(input.json())) return read_weights_beside(input);
  return std::nullopt;
}

}  // namespace

Role role_of(const Hdf5Node& dataset) {
  static const Pattern kOptimizer(R"(^optimizer_weights/|(^|[/\\])optimizer[/\\](.*/)?vars/\d+$)");
  static const Pattern kMetric(R"((^|[/\\])_?(compile_)?metrics[/\\].*vars/\d+$)");
  if (kOptimizer.search(dataset.path)) return Role::kOptimizer;
  if (kMetric.search(dataset.path)) return Role::kOther;
  // A subclassed model files its optimizers and metrics under the names of its attributes.
  static const Pattern kLayer(R"((^|[/\\])_?layers[/\\])");
  static const Pattern kOwnOptimizer(R"(optimizer\w*[/\\]vars/\d+$)");
  static const Pattern kOwnMetric(R"(_(metric|tracker)[/\\]vars/\d+$)");
  if (kLayer.search(dataset.path)) return Role::kModel;
  if (kOwnOptimizer.search(dataset.path)) return Role::kOptimizer;
  // A layer may be called "object_tracker" too, but its weights are not scalars.
  const bool scalar = dataset.dataset && dataset.dataset->shape.empty();
  return scalar && kOwnMetric.search(dataset.path) ? Role::kOther : Role::kModel;
}

Checkpoint with_architecture(Checkpoint weights, FileSystem& fs, const std::string& json_path) {
  const Value json = has_checkpoint_extension(json_path)
                         ? require_model(read_file(fs, json_path), "lending its architecture").config
                         : with_context(json_path, [&] { return parse_json(fs.read(json_path)); });
  if (!is_architecture(json)) fail("{}: not a Keras architecture", json_path);
  weights.files.push_back(json_path);
  return with_context(text("{} and {}", json_path, weights.path), [&] { return attach(weights, json, true); });
}

}  // namespace keras

Format keras_format() {
  return {.name = "keras",
          .extensions = {".keras", ".h5", ".hdf5", ".json"},
          .default_file = "model.json",
          .read = keras::read,
          .write = keras::write,
          .holds = [](DType dtype) { return is_integer(dtype) || is_float(dtype) || dtype == DType::kString; },
          .keeps_metadata = true,
          .framework = Framework::kTensorFlow,
          .holds_keras_model = true};
}

}  // namespace tensorkeep
