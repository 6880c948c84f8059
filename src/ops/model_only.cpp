#include "ops/model_only.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "conventions/roles.h"
#include "conventions/weight_copies.h"
#include "conventions/wrappers.h"
#include "core/tree.h"
#include "ops/rename.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/select.h"
#include "tensorkeep/ops/statistics.h"

namespace tensorkeep {
namespace {

bool belongs_to(const Tensor& tensor, std::string_view part) {
  return tensor.role == Role::kModel && tensor.kind != TensorKind::kBookkeeping && tensor.part == part;
}

/// The parts that still have tensors.
std::vector<PartFacts> remaining_parts(const Checkpoint& checkpoint) {
  std::unordered_set<std::string_view> names;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (belongs_to(tensor, tensor.part)) names.insert(tensor.part);
  }
  std::vector<PartFacts> parts = checkpoint.parts.value_or(std::vector<PartFacts>());
  std::erase_if(parts, [&](const PartFacts& part) { return !names.contains(part.name); });
  return parts;
}

bool is_second_copy(const PartFacts& part, const PartFacts& main) {
  const std::string& original = main.is_copy ? main.copy_of : main.name;
  return part.name != main.name && part.is_copy && part.copy_of == original;
}

/// The default part, if it remains; or else one of which all others are copies.
std::optional<PartFacts> main_part(const std::vector<PartFacts>& parts) {
  if (parts.empty()) return std::nullopt;
  const auto original = std::ranges::find(parts, false, &PartFacts::is_copy);
  const PartFacts& first = original == parts.end() ? parts.front() : *original;
  const bool stands_for_all = std::ranges::all_of(
      parts, [&](const PartFacts& part) { return part.name == first.name || is_second_copy(part, first); });
  if (first.is_default || stands_for_all) return first;
  return std::nullopt;
}

/// Counters, scores and random state are single numbers or integers. A loss's class centres are neither.
bool may_be_learned(const Tensor& tensor) {
  return tensor.role == Role::kOther && tensor.role_evidence != Evidence::kStated && is_float(tensor.dtype) &&
         tensor.count() > 1 && !tensor.name.starts_with(kRanksKey);
}

void drop_training_state(Checkpoint& checkpoint, const Observer& observer) {
  std::vector<std::string> doubted;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (may_be_learned(tensor)) doubted.push_back(tensor.name);
  }
  if (!doubted.empty())
    observer.note(text("left out floats that do not seem to be the model's: {}; --role 'NAME=model' keeps one",
                       some_of(doubted)));
  observer.tally(kLeftOutAsState, "tensor",
                 drop_tensors(checkpoint, [](const Tensor& tensor) { return !belongs_to(tensor, tensor.part); }));
}

/// Drops the main part's copies, and says what becomes of the other parts.
void settle_other_parts(Checkpoint& checkpoint, const std::optional<PartFacts>& main, const Observer& observer) {
  for (const PartFacts& part : remaining_parts(checkpoint)) {
    if (main && part.name == main->name) continue;
    if (main && is_second_copy(part, *main)) {
      observer.tally("left out as a second copy", "tensor",
                     drop_tensors(checkpoint, [&](const Tensor& tensor) { return tensor.part == part.name; }));
      observer.note(text("dropped {}, a second copy of the weights in {}; --part '{}' chooses it instead",
                         quote(part.name), quote(main->name), printable(part.name)));
    } else if (!part.loads_in_place) {
      observer.note(text("the weights in {} keep that prefix; --part '{}' gives them alone, without it",
                         quote(part.name), printable(part.name)));
    }
  }
}

void require_names(const PartFacts& part) {
  if (!part.lacks_names) return;
  const std::string cause = part.is_copy ? text("it is not certain which of those in {} each is", quote(part.copy_of))
                                         : "no single model beside it shows which each is";
  fail(
      "{} is a list of parameters without names, and {}\n  hint: copy them into the model and save that; or take them "
      "by position, with neither --part nor --model-only and in the input's format",
      quote(part.name), cause);
}

/// The main part loses its prefix. The others keep theirs, and lose only their wrappers.
void give_loaders_names(Checkpoint& checkpoint, const std::optional<PartFacts>& main) {
  std::unordered_set<std::string> state_dicts;
  for (const PartFacts& part : remaining_parts(checkpoint)) {
    if (!part.loads_in_place) state_dicts.insert(part.name);
  }
  const auto is_of_main = [&](const Tensor& tensor) { return main && tensor.part == main->name; };
  rename_tensors(checkpoint, [&](const Tensor& tensor) {
    if (!state_dicts.contains(tensor.part) || tensor.name_in_part.empty()) return tensor.name;
    if (is_of_main(tensor)) return tensor.name_in_part;
    const bool only_unwraps = tensor.name == text("{}/{}", tensor.weight_set, tensor.name_in_set) &&
                              tensor.part.size() <= tensor.weight_set.size();
    return only_unwraps ? text("{}/{}", tensor.weight_set, tensor.name_in_part) : tensor.name;
  });
  if (!main || main->loads_in_place) return;
  // It is a flat model from here on.
  for (Tensor& tensor : checkpoint.tensors) {
    if (!is_of_main(tensor)) continue;
    tensor.part.clear();
    tensor.name_in_part.clear();
    tensor.weight_set.clear();
    tensor.name_in_set = tensor.name;
  }
  std::vector<PartFacts> parts = remaining_parts(checkpoint);
  std::erase_if(parts, [](const PartFacts& part) { return part.name.empty(); });
  parts.insert(parts.begin(), {.is_default = true, .reason = main->reason});
  checkpoint.parts = std::move(parts);
}

bool holds_any(const Value& tree, std::initializer_list<Value::Kind> kinds) {
  bool found = false;
  visit(tree, [&](const Value& value, const std::string&) {
    found = found || std::ranges::count(kinds, value.kind()) > 0;
    return !found;
  });
  return found;
}

using PlainEntries = std::vector<std::pair<std::string, Value>>;

/// The outermost entries of a tree's maps that hold no tensor, by path.
void find_plain_entries(const Value& map, const std::string& prefix, PlainEntries& found) {
  if (!map.is(Value::Kind::kMap)) return;
  std::size_t index = 0;
  for (const auto& [key, child] : map.entries()) {
    const std::string path = prefix + key_text(key, index++);
    if (holds_any(child, {Value::Kind::kTensor})) {
      find_plain_entries(child, path + "/", found);
    } else {
      found.emplace_back(path, child);
    }
  }
}

/// What a part's paths start with, and its loader does not expect: "state_dict/module.".
std::optional<std::string> path_prefix_of(const Checkpoint& checkpoint, const PartFacts& part) {
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.part != part.name || tensor.name_in_set.empty()) continue;
    const std::string key = without_inner_wrappers(tensor.name_in_set);
    if (!key.ends_with(key_in_part(tensor))) return std::nullopt;
    const std::string wrappers = key.substr(0, key.size() - key_in_part(tensor).size());
    return tensor.weight_set.empty() ? wrappers : text("{}/{}", tensor.weight_set, wrappers);
  }
  return std::nullopt;
}

/// Of a tree's plain entries, keeps the extra state of the modules under `prefix`, which a strict load_state_dict()
/// asks for. Objects go even so: they would stop a load with weights_only=True.
void keep_extra_state(Checkpoint& checkpoint, const Value& tree, const std::optional<std::string>& prefix,
                      const Observer& observer) {
  PlainEntries entries;
  find_plain_entries(tree, "", entries);
  std::vector<std::string> dropped;
  std::vector<std::string> extra_states;
  for (const auto& [path, value] : entries) {
    if (!is_extra_state(path)) {
      const bool is_empty = value.is_null() || (value.is(Value::Kind::kMap) && value.entries().empty());
      if (!is_empty) dropped.push_back(path);
      continue;
    }
    const std::string unwrapped = without_inner_wrappers(path);
    const bool is_of_model =
        prefix && unwrapped.starts_with(*prefix) && !contains(unwrapped.substr(prefix->size()), "/");
    if (is_of_model && !holds_any(value, {Value::Kind::kObject, Value::Kind::kClass, Value::Kind::kBackReference})) {
      checkpoint.tree = checkpoint.structure();
      checkpoint.tree.add(unwrapped.substr(prefix->size()), value);
    } else {
      dropped.push_back(path);
      extra_states.push_back(path);
    }
  }
  if (!extra_states.empty())
    observer.note(
        text("left out extra state, which a strict load_state_dict() may ask for: {}", some_of(extra_states)));
  observer.tally(kLeftOutAsState, "value", dropped);
}

}  // namespace

std::vector<Tensor> lacking_from_copy(const Checkpoint& left, const std::vector<Tensor>& whole) {
  const std::optional<PartFacts> copy = main_part(remaining_parts(left));
  if (!copy || !copy->is_copy || copy->lacks_names || copy->loads_in_place) return {};
  const auto is_of_copy = [&](const Tensor& tensor) { return belongs_to(tensor, copy->name); };
  // Someone who chose a few of its tensors does not want a whole model.
  if (std::ranges::count_if(left.tensors, is_of_copy) < std::ranges::count_if(whole, is_of_copy)) return {};

  std::unordered_map<std::string_view, const Tensor*> in_copy;
  for (const Tensor& tensor : whole) {
    if (is_of_copy(tensor)) in_copy.emplace(key_in_part(tensor), &tensor);
  }
  // A weight that is tied in the model is in the copy under one of its names, and the others must follow that one.
  std::unordered_map<const Source*, const Tensor*> replacements;
  for (const Tensor& tensor : whole) {
    const auto twin = belongs_to(tensor, copy->copy_of) ? in_copy.find(key_in_part(tensor)) : in_copy.end();
    if (twin != in_copy.end()) replacements.emplace(tensor.source.get(), twin->second);
  }
  std::vector<Tensor> lacking;
  for (const Tensor& tensor : whole) {
    if (!belongs_to(tensor, copy->copy_of) || in_copy.contains(key_in_part(tensor))) continue;
    const auto tied = replacements.find(tensor.source.get());
    const bool is_tied = tied != replacements.end() && tied->second->shape == tensor.shape;
    Tensor& added = lacking.emplace_back(is_tied ? *tied->second : tensor);
    added.name = added.name_in_part = key_in_part(tensor);
    added.name_in_set.clear();
    added.part = copy->name;
    added.view.reset();
  }
  return lacking;
}

void complete_copy(Checkpoint& checkpoint, const std::vector<Tensor>& lacking, const Observer& observer) {
  if (lacking.empty()) return;
  std::vector<std::string> names;
  for (const Tensor& tensor : lacking) {
    checkpoint.tensors.push_back(tensor);
    names.push_back(tensor.name);
  }
  observer.note(text("completed {} with {} that its model has: {}", quote(lacking[0].part),
                     count_of(names.size(), "tensor"), some_of(names)));
}

void keep_model_only(Checkpoint& checkpoint, bool keeps_extra_state, const Observer& observer) {
  const Value tree = std::exchange(checkpoint.tree, {});
  checkpoint.stated_roles.clear();
  drop_training_state(checkpoint, observer);
  const std::optional<PartFacts> main = main_part(remaining_parts(checkpoint));
  settle_other_parts(checkpoint, main, observer);
  require_full_weights(checkpoint, "taken as a model");
  std::optional<std::string> prefix;
  if (main) require_names(*main);
  if (main && keeps_extra_state) prefix = path_prefix_of(checkpoint, *main);
  give_loaders_names(checkpoint, main);
  keep_extra_state(checkpoint, tree, prefix, observer);
}

}  // namespace tensorkeep
