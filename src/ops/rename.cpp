#include "ops/rename.h"

#include "core/tree.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/select.h"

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

}  // namespace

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

}  // namespace tensorkeep
