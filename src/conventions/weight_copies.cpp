#include "conventions/weight_copies.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "core/tree.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kWordsForAverage[] = {
    "ema",       // state_dict_ema, G_ema, ema_params
    "swa",       // swa_model
    "avg",       // model_avg
    "average",   // average_model
    "averaged",  // averaged_model
    "shadow",    // shadow_params
};

/// Whether `other` is the network of `model` once more. Either may lack the second names of tied weights. It may
/// lack buffers, and have counters of its own. What is known to be a moving average may lack frozen weights too.
bool is_named_copy(const FoundPart& other, const FoundPart& model) {
  std::unordered_map<std::string_view, const Tensor*> by_key;
  for (const Tensor* tensor : model.tensors) by_key.emplace(key_in_part(*tensor), tensor);
  std::unordered_set<const Source*> paired;
  for (const Tensor* tensor : other.tensors) {
    if (by_key.contains(key_in_part(*tensor))) paired.insert(tensor->source.get());
  }
  std::unordered_set<const Source*> covered;
  for (const Tensor* tensor : other.tensors) {
    if (tensor->kind == TensorKind::kBookkeeping) continue;
    const auto twin = by_key.find(key_in_part(*tensor));
    if (twin == by_key.end() && (tensor->kind == TensorKind::kCounter || paired.contains(tensor->source.get())))
      continue;
    if (twin == by_key.end() || twin->second->shape != tensor->shape) return false;
    covered.insert(twin->second->source.get());
  }
  if (covered.empty()) return false;
  return other.is_average || std::ranges::all_of(model.tensors, [&](const Tensor* tensor) {
           return tensor->kind != TensorKind::kWeight || covered.contains(tensor->source.get());
         });
}

/// A counter that the model does not have belongs to whatever kept the copy.
void set_own_counters_apart(const FoundPart& copy, const FoundPart& model) {
  std::unordered_set<std::string_view> keys;
  for (const Tensor* tensor : model.tensors) keys.insert(key_in_part(*tensor));
  for (Tensor* tensor : copy.tensors) {
    if (tensor->kind == TensorKind::kCounter && !keys.contains(key_in_part(*tensor)))
      tensor->kind = TensorKind::kBookkeeping;
  }
}

/// Whether a list of parameters could be the model's, in some order.
bool has_shapes_of(const FoundPart& list, const FoundPart& model) {
  std::map<Shape, std::ptrdiff_t> unmatched;
  for (const Tensor* tensor : model.tensors) ++unmatched[tensor->shape];
  return std::ranges::all_of(list.tensors, [&](const Tensor* tensor) { return --unmatched[tensor->shape] >= 0; });
}

/// A file may store tensors in any order, but its tree has that of the state dict.
std::vector<Tensor*> in_tree_order(std::vector<Tensor*> tensors, const Value& tree) {
  std::unordered_map<std::string, std::size_t> position;
  visit(tree, [&](const Value& value, const std::string&) {
    if (value.is(Value::Kind::kTensor)) position.emplace(value.str(), position.size());
    return true;
  });
  std::ranges::stable_sort(tensors, {}, [&](const Tensor* tensor) { return position[tensor->name]; });
  return tensors;
}

/// A format without a tree, such as safetensors, has its names sorted.
bool shows_order(const Checkpoint& checkpoint) { return checkpoint.in_saved_order && !checkpoint.tree.is_null(); }

/// What `model.parameters()` gives, in its order, and any buffers that are not known to be such.
std::vector<Tensor*> possible_parameters(const FoundPart& model, const Value& tree) {
  std::vector<Tensor*> parameters;
  std::unordered_set<const Source*> seen;
  for (Tensor* tensor : in_tree_order(model.tensors, tree)) {
    if (tensor->kind == TensorKind::kWeight && seen.insert(tensor->source.get()).second) parameters.push_back(tensor);
  }
  return parameters;
}

/// Gives each of the list the next parameter that has its shape. Empty if they run out.
std::vector<Tensor*> earliest_partners(const std::vector<Tensor*>& list, const std::vector<Tensor*>& parameters) {
  std::vector<Tensor*> partners;
  for (Tensor* parameter : parameters) {
    if (partners.size() < list.size() && list[partners.size()]->shape == parameter->shape)
      partners.push_back(parameter);
  }
  if (partners.size() < list.size()) partners.clear();
  return partners;
}

/// The list has the order of the model's parameters, but may skip some. If pairing from the front and pairing from the
/// back agree, there is no other way.
void name_parameter_list(FoundPart& part, const Value& tree, std::vector<Tensor*> parameters) {
  std::vector<Tensor*> list = in_tree_order(part.tensors, tree);
  const std::vector<Tensor*> from_front = earliest_partners(list, parameters);
  std::ranges::reverse(list);
  std::ranges::reverse(parameters);
  const std::vector<Tensor*> from_back = earliest_partners(list, parameters);
  if (from_front.empty() || !std::equal(from_front.rbegin(), from_front.rend(), from_back.begin(), from_back.end()))
    return;
  for (std::size_t i = 0; i < list.size(); ++i) list[i]->name_in_part = key_in_part(*from_back[i]);
  part.facts.lacks_names = false;
}

/// The parts that `part` could be a copy of. Any part may be a copy of the main one, but only a moving average of
/// another: two networks of one design, such as a pair of critics, are two models.
std::vector<const FoundPart*> possible_originals(const FoundPart& part, const std::vector<FoundPart>& parts) {
  const bool has_one_main = std::ranges::count_if(parts, &FoundPart::is_main) == 1;
  std::vector<const FoundPart*> originals;
  for (const FoundPart& model : parts) {
    if (&model == &part || model.is_average || model.facts.is_copy) continue;
    const bool is_the_main = has_one_main && model.is_main;
    if (!is_the_main && !part.is_average && !part.is_followed_model) continue;
    const bool fits = part.facts.lacks_names ? has_shapes_of(part, model) : is_named_copy(part, model);
    if (fits && is_the_main) return {&model};
    if (fits) originals.push_back(&model);
  }
  return originals;
}

void find_original(FoundPart& part, const std::vector<FoundPart>& parts, const Checkpoint& checkpoint) {
  const std::vector<const FoundPart*> originals = possible_originals(part, parts);
  if (originals.size() != 1) return;
  const FoundPart& model = *originals[0];
  part.facts.is_copy = true;
  part.facts.copy_of = model.facts.name;
  const std::string_view likeness = part.facts.lacks_names ? "shapes" : "names and shapes";
  part.facts.reason = {Evidence::kChecked, text("it has the {} of {}", likeness, quote(model.facts.name))};
  if (!part.facts.lacks_names) {
    set_own_counters_apart(part, model);
  } else if (shows_order(checkpoint)) {
    name_parameter_list(part, checkpoint.tree, possible_parameters(model, checkpoint.tree));
  }
}

FoundPart first_part_of(Checkpoint& checkpoint) {
  FoundPart part{.facts = checkpoint.parts.value_or(std::vector<PartFacts>()).at(0)};
  for (Tensor& tensor : checkpoint.tensors) {
    if (tensor.role == Role::kModel && tensor.part == part.facts.name) part.tensors.push_back(&tensor);
  }
  return part;
}

}  // namespace

bool is_name_of_average(std::string_view name) {
  std::string words = lower(name);
  std::ranges::replace_if(words, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
  return std::ranges::any_of(words_of(words),
                             [](std::string_view word) { return std::ranges::count(kWordsForAverage, word) > 0; });
}

bool give_names_from(Checkpoint model, Checkpoint& average) {
  FoundPart list = first_part_of(average);
  if (!list.facts.lacks_names) return true;
  if (!shows_order(model) || !shows_order(average)) return false;
  name_parameter_list(list, average.tree, possible_parameters(first_part_of(model), model.tree));
  if (average.parts) average.parts->front() = list.facts;
  return !list.facts.lacks_names;
}

void find_weight_copies(std::vector<FoundPart>& parts, const Checkpoint& checkpoint) {
  // The averages come last, so that each finds its model once, and not its model's other copies too.
  for (FoundPart& part : parts) {
    if (!part.is_main && !part.is_average) find_original(part, parts, checkpoint);
  }
  for (FoundPart& part : parts) {
    if (part.is_average) find_original(part, parts, checkpoint);
  }
}

}  // namespace tensorkeep
