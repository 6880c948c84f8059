#include "tensorkeep/ops/select.h"

#include <map>
#include <unordered_set>

#include "core/pattern.h"
#include "core/tree.h"
#include "ops/names.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;
/// From old name to new. An empty new name removes the tensor.
using Changes = std::unordered_map<std::string, std::string>;

/// Applies changes of names to a tree. A leaf stays in its map if its new name allows that, and moves if not.
class TreeEditor {
 public:
  explicit TreeEditor(const Changes& changes) : changes_(changes) {}

  Value edit(const Value& tree) {
    if (tree.is(Kind::kTensor) || tree.is_null()) return {};
    TreeBuilder builder(edit_at(tree, ""));
    for (const Value& leaf : moved_) builder.insert(leaf.str(), leaf);
    return builder.root();
  }

 private:
  const std::string* change_of(const Value& value) const {
    const auto found = value.is(Kind::kTensor) ? changes_.find(value.str()) : changes_.end();
    return found == changes_.end() ? nullptr : &found->second;
  }

  static Value renamed(const Value& leaf, const std::string& name) {
    Value copy = leaf.shallow_copy();
    copy.node().name = name;
    return copy;
  }

  Value edit_at(const Value& value, const std::string& path) {
    const Replacer replace = [&](const Value& child, const std::string& at) -> std::optional<Value> {
      if (const std::string* name = change_of(child)) {
        if (name->empty()) return Value();
        // An item of a list keeps its place, and so its path.
        fail("tensor {} is not a value in a mapping, so it cannot be renamed\n  hint: use --model-only",
             quote(child.str()));
      }
      return child.is(Kind::kMap) ? std::optional(edit_map(child, at)) : std::nullopt;
    };
    return transform(value, replace, path);
  }

  Value edit_map(const Value& map, const std::string& path) {
    const std::string prefix = path.empty() ? "" : path + "/";
    Value result = map.shallow_copy();
    result.node().entries.clear();
    std::size_t index = 0;
    for (const auto& [key, child] : map.entries()) {
      const std::string at = prefix + key_text(key, index++);
      const std::string* name = change_of(child);
      if (!name) {
        if (!change_of(key)) result.add(key, edit_at(child, at));
      } else if (!name->empty() && name->starts_with(prefix)) {
        result.add(name->substr(prefix.size()), renamed(edit_children(child, at), *name));
      } else if (!name->empty()) {
        moved_.push_back(renamed(edit_children(child, at), *name));
      }
    }
    return result;
  }

  Value edit_children(const Value& leaf, const std::string& path) {
    Value copy = leaf.shallow_copy();
    if (auto& instance = copy.node().instance) instance->state = edit_at(instance->state, path);
    return copy;
  }

  const Changes& changes_;
  std::vector<Value> moved_;
};

void rename_tensors(Checkpoint& checkpoint, const std::function<std::string(const Tensor&)>& new_name) {
  Changes changes;
  std::unordered_map<std::string, std::string> owners;
  for (Tensor& tensor : checkpoint.tensors) {
    std::string name = new_name(tensor);
    if (name.empty()) fail("renaming would leave tensor {} with no name", quote(tensor.name));
    if (const auto [owner, first] = owners.emplace(name, tensor.name); !first) {
      fail("tensors {} and {} would both be named {}", quote(owner->second), quote(tensor.name), quote(name));
    }
    if (name != tensor.name) changes.emplace(tensor.name, name);
    tensor.name = std::move(name);
  }
  if (!changes.empty()) checkpoint.tree = TreeEditor(changes).edit(checkpoint.tree);
}

void filter(Checkpoint& checkpoint, const std::vector<std::string>& expressions, bool keep, bool model_only,
            const Observer& observer) {
  std::unordered_set<const Tensor*> matched;
  bool any_pattern = false;
  for (const std::string& expression : expressions) {
    // As for deeplearn.js's dumper, an empty pattern is no pattern.
    if (expression.empty()) continue;
    any_pattern = true;
    const Pattern pattern(expression);
    bool used = false;
    for (const Tensor& tensor : checkpoint.tensors) {
      if (!pattern.match(tensor.name) &&
          !(model_only && !tensor.name_in_set.empty() && pattern.match(tensor.name_in_set)))
        continue;
      matched.insert(&tensor);
      used = true;
    }
    if (!used) observer.note(text("no tensor's name starts with {}", quote(expression)));
  }
  if (!any_pattern) return;
  const auto dropped =
      drop_tensors(checkpoint, [&](const Tensor& tensor) { return matched.contains(&tensor) != keep; });
  if (!dropped.empty()) observer.note(text("dropped {}: {}", count_of(dropped.size(), "tensor"), some_of(dropped)));
}

/// A set's tensors, by the names that the model knows.
using WeightSet = std::map<std::string, Tensor>;

/// Whether `shadow`, a list of parameters that have lost their names, could be those of `main`.
bool has_shapes_of(const WeightSet& shadow, const WeightSet& main) {
  std::map<Shape, std::ptrdiff_t> unmatched;
  for (const auto& entry : main) ++unmatched[entry.second.shape];
  return std::ranges::all_of(shadow, [&](const auto& entry) { return --unmatched[entry.second.shape] >= 0; });
}

/// Whether `other` is the network of `main` once more. A moving average may lack buffers and the second names of tied
/// weights, and may have counters of its own.
bool is_copy_of(const WeightSet& other, const WeightSet& main) {
  static const Pattern kBuffer(R"((^|[._])(running_mean|running_var|inv_freq|mask)$)");
  std::unordered_set<const Source*> covered;
  for (const auto& [name, tensor] : other) {
    const auto twin = main.find(name);
    if (twin == main.end() && is_integer(tensor.dtype) && tensor.shape.empty()) continue;
    if (twin == main.end() || twin->second.shape != tensor.shape) return false;
    covered.insert(twin->second.source.get());
  }
  return !covered.empty() && std::ranges::all_of(main, [&](const auto& entry) {
    return covered.contains(entry.second.source.get()) || !is_float(entry.second.dtype) || kBuffer.search(entry.first);
  });
}

bool holds(const Value& tree, std::initializer_list<Kind> kinds) {
  bool found = false;
  visit(tree, [&](const Value& value, const std::string&) {
    found = found || std::ranges::count(kinds, value.kind()) > 0;
    return !found;
  });
  return found;
}

/// The outermost entries of a tree's maps that hold no tensor, by path.
void find_plain_entries(const Value& map, const std::string& prefix,
                        std::vector<std::pair<std::string, Value>>& found) {
  if (!map.is(Kind::kMap)) return;
  std::size_t index = 0;
  for (const auto& [key, child] : map.entries()) {
    const std::string path = prefix + key_text(key, index++);
    if (holds(child, {Kind::kTensor})) {
      find_plain_entries(child, path + "/", found);
    } else {
      found.emplace_back(path, child);
    }
  }
}

/// Of a tree's plain entries, keeps the extra state of the modules in `set`, which a strict load_state_dict() asks for.
/// Objects go even so: they would stop a load with weights_only=True.
void keep_extra_state(Checkpoint& checkpoint, const Value& tree, const std::optional<std::string>& set,
                      const Observer& observer) {
  std::vector<std::pair<std::string, Value>> entries;
  find_plain_entries(tree, "", entries);
  const std::string prefix = set && !set->empty() ? *set + "/" : "";
  std::vector<std::string> dropped;
  for (const auto& [path, value] : entries) {
    const bool is_extra = path.ends_with("_extra_state");
    if (set && is_extra && path.starts_with(prefix) && !contains(path.substr(prefix.size()), "/") &&
        !holds(value, {Kind::kObject, Kind::kClass, Kind::kBackReference})) {
      checkpoint.tree = checkpoint.structure();
      checkpoint.tree.add(path.substr(prefix.size()), value);
    } else if (is_extra) {
      dropped.insert(dropped.begin(), path);
    } else if (!value.is_null() && !(value.is(Kind::kMap) && value.entries().empty())) {
      dropped.push_back(path);
    }
  }
  if (!dropped.empty())
    observer.note(text("dropped {} besides the tensors: {}", count_of(dropped.size(), "value"), some_of(dropped)));
}

/// The set that is the model: the only one, or else the one that is named so.
std::optional<std::string> main_set(const std::map<std::string, WeightSet>& sets) {
  if (sets.size() == 1) return sets.begin()->first;
  std::optional<std::string> found;
  for (const auto& entry : sets) {
    if (!is_main_weight_set(entry.first)) continue;
    if (found) return std::nullopt;
    found = entry.first;
  }
  return found;
}

void keep_model_only(Checkpoint& checkpoint, const Selection& selection, const Observer& observer) {
  const auto optimizer_tensors = std::ranges::count(checkpoint.tensors, Role::kOptimizer, &Tensor::role);
  const Value tree = std::exchange(checkpoint.tree, {});
  const auto dropped = drop_tensors(checkpoint, [](const Tensor& tensor) { return tensor.role != Role::kModel; });
  if (!dropped.empty()) {
    observer.note(text("dropped {} of the optimizer and {} not of the model: {}", count_of(optimizer_tensors, "tensor"),
                       count_of(dropped.size() - optimizer_tensors, "other"), some_of(dropped, 2)));
  }
  std::map<std::string, WeightSet> sets;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (!tensor.name_in_set.empty()) sets[tensor.weight_set].emplace(without_wrappers(tensor.name_in_set), tensor);
  }
  const auto main = main_set(sets);
  for (const auto& entry : sets) {
    const std::string& set = entry.first;
    if (set == main) continue;
    const auto is_copy = entry.second.contains("0") ? has_shapes_of : is_copy_of;
    if (main && is_copy(entry.second, sets[*main])) {
      drop_tensors(checkpoint, [&](const Tensor& tensor) { return tensor.weight_set == set; });
      observer.note(text("dropped {0}, a second copy of the weights in {1}; --keep '{2}/' chooses it instead",
                         quote(set), quote(*main), printable(set)));
    } else {
      observer.note(text("the weights in {} keep that prefix; --keep '{}/' gives them alone, without it", quote(set),
                         printable(set)));
    }
  }
  rename_tensors(checkpoint, [&](const Tensor& tensor) {
    return tensor.weight_set == main && !tensor.name_in_set.empty() ? tensor.name_in_set : tensor.name;
  });
  // Patterns apply to tensors alone, so the extra state would no longer fit them.
  const bool as_saved =
      selection.keep.empty() && selection.drop.empty() && selection.rename.empty() && !selection.strip_wrappers;
  keep_extra_state(checkpoint, tree, as_saved ? main : std::nullopt, observer);
}

}  // namespace

std::vector<std::string> drop_tensors(Checkpoint& checkpoint, const std::function<bool(const Tensor&)>& unwanted) {
  std::vector<Tensor> kept;
  std::vector<std::string> dropped;
  Changes changes;
  for (Tensor& tensor : checkpoint.tensors) {
    if (unwanted(tensor)) {
      dropped.push_back(tensor.name);
      changes.emplace(tensor.name, "");
    } else {
      kept.push_back(std::move(tensor));
    }
  }
  checkpoint.tensors = std::move(kept);
  if (!changes.empty()) checkpoint.tree = TreeEditor(changes).edit(checkpoint.tree);
  return dropped;
}

Checkpoint select(Checkpoint checkpoint, const Selection& selection, const Observer& observer) {
  with_context(checkpoint.path, [&] {
    const bool had_tensors = !checkpoint.tensors.empty();
    filter(checkpoint, selection.keep, true, selection.model_only, observer);
    filter(checkpoint, selection.drop, false, selection.model_only, observer);
    if (selection.model_only) keep_model_only(checkpoint, selection, observer);
    if (had_tensors && checkpoint.tensors.empty())
      fail("no tensor is left\n  hint: `tensorkeep ls` shows their names and roles");
    if (selection.strip_wrappers)
      rename_tensors(checkpoint, [](const Tensor& tensor) { return without_wrappers(tensor.name); });
    for (const auto& rule : selection.rename) {
      const Pattern pattern(rule.first);
      if (std::ranges::none_of(checkpoint.tensors,
                               [&](const Tensor& tensor) { return pattern.match(tensor.name).has_value(); })) {
        observer.note(text("no tensor's name starts with {}", quote(rule.first)));
      }
      rename_tensors(checkpoint, [&](const Tensor& tensor) { return pattern.replace_start(tensor.name, rule.second); });
    }
  });
  return checkpoint;
}

}  // namespace tensorkeep
