// Finds the models inside one checkpoint, and the names that their loaders expect.

#include <algorithm>
#include <map>

#include "conventions/adapter_names.h"
#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "conventions/weight_copies.h"
#include "conventions/wrappers.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// What keeps a moving average files these beside the model that it wraps.
constexpr std::string_view kCountersOfAverages[] = {
    "n_averaged",  // torch.optim.swa_utils.AveragedModel: n_averaged, module.fc.weight
    "steps",       // mmengine: steps, module.fc.weight
    "step",        // ema_pytorch: initted, step, online_model.fc.weight, ema_model.fc.weight
    "initted",
};
constexpr std::string_view kAveragedCopy = "ema_model.";
constexpr std::string_view kOnlineCopy = "online_model.";

/// Comparing each part with every other takes too long for a file that holds thousands, such as a history of weights.
constexpr std::size_t kMostPartsToCompare = 256;

using TensorGroups = std::map<std::string, std::vector<Tensor*>>;

std::string_view key_in_set(const Tensor& tensor) {
  return tensor.name_in_set.empty() ? tensor.name : tensor.name_in_set;
}

std::string_view top_key_of(std::string_view path) { return path.substr(0, path.find('/')); }

bool is_counter_of_average(const Tensor& tensor) {
  return tensor.count() == 1 && std::ranges::count(kCountersOfAverages, key_in_set(tensor)) > 0;
}

/// A tensor, and its key with as many wrappers taken off as are known so far.
struct KeyedTensor {
  Tensor* tensor;
  std::string_view key;
};

/// Takes `start` off all keys, if all have it.
bool strip_from_all(std::vector<KeyedTensor>& members, std::string_view start) {
  const auto has_start = [&](const KeyedTensor& member) {
    return member.key.starts_with(start) && member.key.size() > start.size();
  };
  if (members.empty() || !std::ranges::all_of(members, has_start)) return false;
  for (KeyedTensor& member : members) member.key.remove_prefix(start.size());
  return true;
}

/// Sets `name_in_part`: the key without `start` and without wrappers.
void unwrap_names(FoundPart& part, std::string_view start = "") {
  std::vector<KeyedTensor> members;
  std::vector<Tensor*> counters;
  for (Tensor* tensor : part.tensors) {
    const std::string_view key = key_in_set(*tensor);
    if (key != tensor->name || has_inner_wrapper(key)) tensor->name_in_part = without_inner_wrappers(key);
    if (is_counter_of_average(*tensor)) {
      counters.push_back(tensor);
    } else {
      members.push_back({tensor, tensor->name_in_part.empty() ? key : tensor->name_in_part});
    }
  }
  bool was_wrapped = !start.empty() && strip_from_all(members, start);
  const auto strip = [&](std::string_view wrapper) { return strip_from_all(members, wrapper); };
  while (std::ranges::any_of(outer_wrappers(), strip)) was_wrapped = true;
  if (!was_wrapped) return;
  for (const KeyedTensor& member : members) member.tensor->name_in_part = std::string(member.key);
  for (Tensor* counter : counters) counter->kind = TensorKind::kBookkeeping;
  if (!counters.empty()) part.is_average = true;
}

/// ema_pytorch keeps the average, and usually the model too, in one state dict.
bool holds_average_and_model(const std::vector<Tensor*>& tensors) {
  bool has_average = false;
  bool has_counter = false;
  for (const Tensor* tensor : tensors) {
    const std::string_view key = key_in_set(*tensor);
    if (key.starts_with(kAveragedCopy)) {
      has_average = true;
    } else if (is_counter_of_average(*tensor)) {
      has_counter = true;
    } else if (!key.starts_with(kOnlineCopy)) {
      return false;
    }
  }
  return has_average && has_counter;
}

void add_average_and_model(const FoundPart& whole, std::vector<FoundPart>& parts) {
  const bool stands_alone = whole.facts.name.empty() || whole.is_main;
  const Reason reason{Evidence::kChecked, "the state dict has ema_pytorch's keys"};
  FoundPart average{.facts = {.name = stands_alone ? "ema_model" : whole.facts.name, .reason = reason},
                    .is_average = true};
  FoundPart online{
      .facts = {.name = stands_alone ? "online_model" : whole.facts.name + "/online_model", .reason = reason},
      .is_main = stands_alone,
      .is_followed_model = true};
  for (Tensor* tensor : whole.tensors) {
    FoundPart& owner = key_in_set(*tensor).starts_with(kOnlineCopy) ? online : average;
    owner.tensors.push_back(tensor);
  }
  unwrap_names(average, kAveragedCopy);
  unwrap_names(online, kOnlineCopy);
  parts.push_back(std::move(average));
  if (!online.tensors.empty()) parts.push_back(std::move(online));
}

/// diffusers' EMAModel and torch_ema keep "shadow_params", a list that has lost its names.
bool is_parameter_list(const std::string& set, const std::vector<Tensor*>& tensors) {
  return is_name_of_average(set) &&
         std::ranges::all_of(tensors, [](const Tensor* tensor) { return parse_int(tensor->name_in_set).has_value(); });
}

/// "ema" for the set "ema/shadow_params", unless another set lies under "ema" too.
std::string part_name_for(const std::string& set, const TensorGroups& sets) {
  const std::string_view top = top_key_of(set);
  const auto sharing = std::ranges::count_if(sets, [&](const auto& other) { return top_key_of(other.first) == top; });
  return sharing == 1 ? std::string(top) : set;
}

Reason reason_for_set(const std::string& set, const std::vector<Tensor*>& tensors) {
  if (tensors[0]->role_evidence == Evidence::kStated) return {Evidence::kStated, "it is stated to be a model"};
  if (set.empty()) return {Evidence::kGuessed, "the file holds one flat model"};
  return {Evidence::kGuessed, text("{} is laid out as a model's weights are", quote(set))};
}

/// Our step of a Trainer has the adapter under "model", and under "unfrozen" the base's weights that were trained with
/// it. They are one model, and PEFT loads both from one file.
void join_unfrozen_weights(std::vector<FoundPart>& parts) {
  const auto stated_part = [&](std::string_view name) {
    return std::ranges::find_if(parts, [&](const FoundPart& part) {
      return part.facts.name == name && part.facts.reason.evidence == Evidence::kStated;
    });
  };
  const auto has_pefts_name = [](const Tensor* tensor) {
    return key_in_part(*tensor).starts_with("base_model.") || key_in_part(*tensor) == "prompt_embeddings";
  };
  const auto adapter = stated_part("model");
  const auto unfrozen = stated_part("unfrozen");
  if (adapter == parts.end() || unfrozen == parts.end() || !std::ranges::any_of(adapter->tensors, has_pefts_name))
    return;
  for (Tensor* tensor : unfrozen->tensors) {
    // Transformers' add_adapter() puts no wrapper around the model.
    if (!has_pefts_name(tensor)) tensor->name_in_part = text("{}{}", adapter_names::kPeftRoot, key_in_part(*tensor));
    adapter->tensors.push_back(tensor);
  }
  parts.erase(unfrozen);
}

std::vector<FoundPart> parts_from_sets(const TensorGroups& sets) {
  std::vector<FoundPart> parts;
  for (const auto& [set, tensors] : sets) {
    FoundPart part{.facts = {.name = sets.size() > kMostPartsToCompare ? set : part_name_for(set, sets),
                             .lacks_names = is_parameter_list(set, tensors),
                             .reason = reason_for_set(set, tensors)},
                   .tensors = tensors,
                   .is_main = is_main_weight_set(set),
                   .is_average = is_name_of_average(set)};
    if (holds_average_and_model(tensors)) {
      add_average_and_model(part, parts);
      continue;
    }
    if (!part.facts.lacks_names) unwrap_names(part);
    // What is filed as the model is the model, even if it is an average too.
    if (part.is_main) part.is_average = false;
    parts.push_back(std::move(part));
  }
  join_unfrozen_weights(parts);
  return parts;
}

FoundPart nested_part(const std::string& name, const std::vector<Tensor*>& tensors, std::string_view why) {
  return {.facts = {.name = name, .loads_in_place = true, .reason = {Evidence::kGuessed, std::string(why)}},
          .tensors = tensors,
          .is_main = is_main_weight_set(name),
          .is_average = is_name_of_average(name)};
}

/// Flax's {"params": ..., "batch_stats": ..., "ema_params": ...} is one model and its moving average.
std::vector<FoundPart> parts_from_collections(const TensorGroups& groups) {
  std::vector<FoundPart> parts = {nested_part("params", {}, "it holds Flax's collections")};
  parts[0].is_main = true;
  for (const auto& [top, tensors] : groups) {
    if (!is_name_of_average(top)) {
      parts[0].tensors.insert(parts[0].tensors.end(), tensors.begin(), tensors.end());
      continue;
    }
    parts.push_back(nested_part(top, tensors, "it is named as a moving average is"));
    for (Tensor* tensor : tensors) tensor->name_in_part = "params" + tensor->name.substr(top.size());
  }
  if (parts.size() == 1) parts.clear();
  return parts;
}

/// The models of Flax's {"generator": {"params": ...}, ...}, or of tf.train.Checkpoint(generator=..., ...). TensorFlow
/// restores by the path from the root, so there the names stay.
std::vector<FoundPart> parts_from_objects(const TensorGroups& groups) {
  std::vector<FoundPart> parts;
  for (const auto& [top, tensors] : groups) {
    const auto holds = [&, &members = tensors, &key = top](std::string_view child) {
      const std::string start = text("{}/{}", key, child);
      return std::ranges::any_of(members, [&](const Tensor* tensor) { return tensor->name.starts_with(start); });
    };
    if (holds("params/")) {
      parts.push_back(nested_part(top, tensors, "it holds Flax's collections"));
      for (Tensor* tensor : tensors)
        tensor->name_in_part = tensor->name.substr(std::min(top.size() + 1, tensor->name.size()));
    } else if (!top.starts_with("layer_with_weights-") && !top.starts_with('_') &&
               (holds("layer_with_weights-") || holds("_functional/") || holds("_operations/"))) {
      parts.push_back(nested_part(top, tensors, "it is a Keras model among the checkpoint's objects"));
    }
  }
  // Models among other objects are the pieces of one larger model.
  if (parts.size() == groups.size() && parts.size() > 1) return parts;
  for (const FoundPart& part : parts) {
    for (Tensor* tensor : part.tensors) tensor->name_in_part.clear();
  }
  return {};
}

/// For the frameworks that nest their weights rather than keep them in state dicts. Empty if it is one model.
std::vector<FoundPart> parts_from_paths(const std::vector<Tensor*>& tensors) {
  TensorGroups groups;
  for (Tensor* tensor : tensors) {
    if (contains(tensor->name, "/") && !tensor->shape.empty())
      groups[std::string(top_key_of(tensor->name))].push_back(tensor);
  }
  if (groups.size() < 2) return {};
  // Scalars make no model, but belong to the one that they lie in.
  for (Tensor* tensor : tensors) {
    const auto group = tensor->shape.empty() ? groups.find(std::string(top_key_of(tensor->name))) : groups.end();
    if (group != groups.end()) group->second.push_back(tensor);
  }
  return groups.contains("params") ? parts_from_collections(groups) : parts_from_objects(groups);
}

/// The only model that is no copy of another; or else the only one that is named as the model is.
void choose_default_part(std::vector<FoundPart>& parts) {
  const auto is_original = [](const FoundPart& part) { return !part.facts.is_copy; };
  if (std::ranges::count_if(parts, is_original) == 1) {
    std::ranges::find_if(parts, is_original)->facts.is_default = true;
  } else if (std::ranges::count_if(parts, &FoundPart::is_main) == 1) {
    std::ranges::find_if(parts, &FoundPart::is_main)->facts.is_default = true;
  }
  std::ranges::stable_partition(parts, [](const FoundPart& part) { return part.facts.is_default; });
}

std::vector<FoundPart> find_inner_parts(Checkpoint& checkpoint) {
  TensorGroups sets;
  std::vector<Tensor*> loose;
  for (Tensor& tensor : checkpoint.tensors) {
    tensor.part.clear();
    tensor.name_in_part.clear();
    if (tensor.role != Role::kModel) continue;
    if (tensor.name_in_set.empty()) {
      loose.push_back(&tensor);
    } else {
      sets[tensor.weight_set].push_back(&tensor);
    }
  }
  if (!sets.empty() || loose.empty()) return parts_from_sets(sets);
  // A graph refers to its weights by name, so there they stay as they are.
  if (checkpoint.framework == Framework::kOnnx || checkpoint.framework == Framework::kGgml)
    return {{.facts = {.reason = {Evidence::kStated, "the format holds one model"}}, .tensors = loose}};
  if (std::vector<FoundPart> nested = parts_from_paths(loose); !nested.empty()) return nested;
  return parts_from_sets({{"", loose}});
}

}  // namespace

void decide_inner_parts(Checkpoint& checkpoint) {
  std::vector<FoundPart> parts = find_inner_parts(checkpoint);
  if (parts.size() > 1 && parts.size() <= kMostPartsToCompare) find_weight_copies(parts, checkpoint);
  choose_default_part(parts);
  checkpoint.parts.emplace();
  for (FoundPart& part : parts) {
    for (Tensor* tensor : part.tensors) tensor->part = part.facts.name;
    checkpoint.parts->push_back(std::move(part.facts));
  }
}

}  // namespace tensorkeep
