#include <set>

#include "containers/json.h"
#include "core/pattern.h"
#include "formats/keras/keras.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::keras {
namespace {

constexpr std::string_view kWeightsGroup = "model_weights";

/// The outermost group above `path`, or `path` itself, that is there only for training; or empty.
std::string training_group(std::string_view path) {
  static const Pattern kTraining(R"(optimizer_weights(?=/|$)|(.*?[/\\])??(optimizer|_?(compile_)?metrics)(?=[/\\]|$))");
  const auto found = kTraining.match(path);
  return found ? std::string(found->front()) : "";
}

/// The group that must go if this dataset does; empty if the model needs it.
std::string group_to_drop(const Hdf5Node& dataset) {
  std::string group = training_group(dataset.path);
  if (!group.empty() || role_of(dataset) == Role::kModel) return group;
  return dataset.path.substr(0, dataset.path.rfind("vars/") - 1);
}

bool lies_in(std::string_view path, const std::set<std::string>& groups) {
  return std::ranges::any_of(groups, [&](const std::string& group) {
    return path.starts_with(group) &&
           (path.size() == group.size() || path[group.size()] == '/' || path[group.size()] == '\\');
  });
}

/// Keras chooses its loader by a weights file's name alone.
void require_fitting_name(const Checkpoint& checkpoint, Filing filing, const std::string& path) {
  const bool new_name = lower(path).ends_with(".weights.h5");
  const bool old_name = !new_name && (extension_of(path) == ".h5" || extension_of(path) == ".hdf5");
  if (filing == Filing::kByPosition && old_name) {
    fail(
        "{}: under this name Keras expects the layout of Keras 1 and 2, but these weights have that of Keras 3\n"
        "  hint: end the name in .weights.h5",
        path);
  }
  // Early versions of Keras 2 wrote, and read, their own layout under such a name.
  if (filing == Filing::kByName && new_name && !lower(checkpoint.path).ends_with(".weights.h5")) {
    fail(
        "{}: under this name Keras expects the layout of Keras 3, but these weights have that of Keras 1 and 2\n"
        "  hint: end the name in .h5, but not in .weights.h5; `tensorkeep split` writes the weights alone",
        path);
  }
}

std::string json_of(const Value& config) { return to_json(config, {.ascii = true, .python_floats = true}); }

/// A file's nodes and architecture, with the checkpoint's tensors in the place of those that were read.
class Contents {
 public:
  Contents(const Checkpoint& checkpoint, const KerasOrigin& origin)
      : origin_(origin), config_(origin.config.shallow_copy()) {
    std::unordered_map<std::string_view, const Tensor*> tensors;
    for (const Tensor& tensor : checkpoint.tensors) tensors.emplace(tensor.stored_name, &tensor);
    std::set<std::string> dropped_groups;
    for (Hdf5Node node : origin.nodes) {
      const auto found = tensors.find(node.path);
      if (node.dataset && found == tensors.end()) {
        if (origin.filing == Filing::kNone) continue;
        const std::string group = group_to_drop(node);
        dropped_groups.insert(group);
        if (group.empty())
          fail("Keras needs the weight {}, so it cannot be dropped\n  hint: --cut-at removes layers", quote(node.path));
      } else if (node.dataset) {
        fill(node, *found->second);
      }
      nodes_.push_back(std::move(node));
    }
    for (const Tensor& tensor : checkpoint.tensors) {
      if (!lies_in(tensor.name, dropped_groups)) continue;
      if (tensor.role == Role::kModel) fail("Keras needs all that is filed with the weight {}", quote(tensor.name));
      if (tensor.role == Role::kOptimizer) {
        fail("Keras needs all of an optimizer's state or none, but {} would remain\n  hint: use --model-only",
             quote(tensor.name));
      }
    }
    if (!dropped_groups.empty()) forget_training(dropped_groups);
    if (!checkpoint.metadata.empty()) metadata_ = metadata_to_json(checkpoint);
  }

  /// A file for load_weights().
  SourcePtr weights_file(const Observer& observer) {
    if (origin_.filing == Filing::kByName && !origin_.weights_root.empty()) {
      if (std::ranges::count(nodes_, "optimizer_weights", &Hdf5Node::path) > 0)
        observer.note("left out the optimizer, which a weights file cannot hold");
      std::erase_if(nodes_, [](const Hdf5Node& node) { return split(node.path, '/')[0] != kWeightsGroup; });
      for (Hdf5Node& node : nodes_) node.path.erase(0, kWeightsGroup.size() + 1);
    }
    return build();
  }

  /// A file for load_model(), in the layout of Keras 1 and 2.
  SourcePtr whole_file() {
    if (origin_.weights_root.empty()) {
      Hdf5Node root;
      for (const char* name : {"keras_version", "backend"}) {
        if (const Hdf5Array* attribute = nodes_.front().attribute(name)) root.set(*attribute);
      }
      for (Hdf5Node& node : nodes_)
        node.path = node.path.empty() ? kWeightsGroup : text("{}/{}", kWeightsGroup, node.path);
      nodes_.insert(nodes_.begin(), std::move(root));
    }
    nodes_.front().set(Hdf5Array::of_string("model_config", json_of(config_)));
    return build();
  }

  Layout archive() {
    ZipWriter zip;
    if (origin_.other_members.empty())
      zip.add("metadata.json",
              json_of(Value::map({{"keras_version", origin_.version.empty() ? "3" : origin_.version}})));
    for (const auto& [name, content] : origin_.other_members) zip.add(name, content);
    zip.add("config.json", json_of(config_));
    zip.add("model.weights.h5", build());
    return zip.finish();
  }

  std::string architecture() const {
    if (origin_.filing == Filing::kByName && !origin_.version.empty()) config_.set("keras_version", origin_.version);
    return json_of(config_);
  }

 private:
  void fill(Hdf5Node& node, const Tensor& tensor) const {
    if (tensor.name != node.path && origin_.filing != Filing::kNone)
      fail("Keras finds the weight {} by its path, so it cannot be renamed", quote(node.path));
    if (tensor.dtype == DType::kBFloat16 && origin_.filing == Filing::kByName)
      fail("Keras cannot read bfloat16 from an .h5 file of this layout");
    node.path = tensor.name;
    node.data = tensor.source;
    if (node.dataset) node.dataset->dtype = tensor.dtype;
    if (node.text_of("dtype") == "bfloat16") node.erase("dtype");
    if (tensor.dtype == DType::kBFloat16) node.set(Hdf5Array::of_string("dtype", "bfloat16"));
  }

  void forget_training(const std::set<std::string>& dropped_groups) {
    std::erase_if(nodes_, [&](const Hdf5Node& node) {
      return (!training_group(node.path).empty() || lies_in(node.path, dropped_groups)) &&
             !node.path.starts_with(kWeightsGroup);
    });
    nodes_.front().erase("training_config");
    if (!config_.is_null()) config_.erase("compile_config");
  }

  SourcePtr build() {
    if (!metadata_.empty()) nodes_.front().set(Hdf5Array::of_string(std::string(kMetadataAttribute), metadata_));
    return build_hdf5(nodes_);
  }

  const KerasOrigin& origin_;
  Value config_;
  std::vector<Hdf5Node> nodes_;
  std::string metadata_;
};

}  // namespace

OutputPlan write(const Checkpoint& checkpoint, const Target& target) {
  const auto* origin = checkpoint.origin_as<KerasOrigin>();
  if (!origin) {
    fail(
        "Keras files are written only from Keras files: {} has no Keras layers to file its tensors under, and its "
        "layouts and gate orders would not be translated\n  hint: for a Keras model's variables, call "
        "tk.restore(model, path) and save the model; for others, write an .npz and assign the arrays",
        checkpoint.path);
  }
  Contents contents(checkpoint, *origin);
  const std::string extension = extension_of(target.path);
  const bool by_position = origin->filing == Filing::kByPosition;
  const bool weights_only = lower(target.path).ends_with(".weights.h5");
  const bool has_assets = std::ranges::any_of(origin->other_members,
                                              [](const auto& member) { return member.first.starts_with("assets/"); });
  OutputPlan plan;
  if (extension == ".keras" || (by_position && origin->config_belongs && !weights_only && extension != ".json")) {
    require_model(checkpoint, "a .keras file");
    if (!by_position)
      fail("{}: a model in the layout of Keras 1 and 2 cannot become a .keras file\n  hint: write an .h5 file",
           checkpoint.path);
    if (extension == ".h5" || extension == ".hdf5")
      fail("{}: this model is written as .keras, .weights.h5 or .json", target.path);
    plan.add(target.path, contents.archive());
    return plan;
  }
  require_fitting_name(checkpoint, origin->filing, target.path);
  if (!origin->unzipped_config.is_null() && base_name(target.path) == "model.weights.h5") {
    // The folder's other files are side files, and are copied. This one must fit the weights.
    const std::string config = contents.architecture();
    if (parse_json(config) != origin->unzipped_config)
      plan.add(join_path(folder_of(target.path), "config.json"), Layout(config));
    plan.add(target.path, Layout(contents.weights_file(target.observer)));
    return plan;
  }
  if (has_assets && extension == ".json") {
    fail(
        "{}: it has assets, such as vocabularies, which neither its architecture nor its weights would hold\n  hint: "
        "keep it as a .keras file; or, for the weights alone, convert it to a .weights.h5 file",
        checkpoint.path);
  }
  if (has_assets)
    target.observer.note("left out the model's assets, such as vocabularies, which only a .keras file holds");
  if (extension == ".json") {
    require_model(checkpoint, "splitting");
    const std::string stem = target.path.substr(0, target.path.size() - extension.size());
    plan.add(stem + (by_position ? ".weights.h5" : "_weights.h5"), Layout(contents.weights_file(target.observer)));
    plan.add(target.path, Layout(contents.architecture()));
  } else if (origin->config_belongs && !weights_only) {
    plan.add(target.path, Layout(contents.whole_file()));
  } else {
    if (origin->config_belongs) target.observer.note("left out the architecture, as the name asks for weights alone");
    plan.add(target.path, Layout(contents.weights_file(target.observer)));
  }
  return plan;
}

}  // namespace tensorkeep::keras
