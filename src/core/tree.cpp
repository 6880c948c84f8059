#include "core/tree.h"

#include <algorithm>

#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

/// Calls `action(child)` on each child of `node`, with `path` extended to the child's.
template <class Action>
void for_each_child(Value::Node& node, std::string& path, const Action& action) {
  const auto descend = [&](std::string_view key, Value& child) {
    const std::size_t length = path.size();
    if (length > 0) path += '/';
    path += key;
    action(child);
    path.resize(length);
  };
  for (std::size_t i = 0; i < node.items.size(); ++i) descend(std::to_string(i), node.items[i]);
  for (std::size_t i = 0; i < node.entries.size(); ++i) {
    auto& [key, value] = node.entries[i];
    if (key.has_node()) descend(text("{}.key", i), key);
    descend(key_text(key, i), value);
  }
  if (!node.instance) return;
  if (node.instance->arguments.has_node()) descend("args", node.instance->arguments);
  if (node.instance->state.is(Kind::kMap)) {
    action(node.instance->state);
  } else if (!node.instance->state.is_null()) {
    descend("state", node.instance->state);
  }
}

void visit_at(const Value& value, std::string& path,
              const std::function<bool(const Value&, const std::string&)>& visitor) {
  if (!visitor(value, path) || !value.has_node()) return;
  for_each_child(value.node(), path, [&](const Value& child) { visit_at(child, path, visitor); });
}

Value transform_at(const Value& value, std::string& path, const Replacer& replace) {
  if (auto replacement = replace(value, path)) return *std::move(replacement);
  Value copy = value.shallow_copy();
  if (copy.has_node()) {
    for_each_child(copy.node(), path, [&](Value& child) { child = transform_at(child, path, replace); });
  }
  return copy;
}

}  // namespace

void visit(const Value& tree, const std::function<bool(const Value&, const std::string&)>& visitor) {
  std::string path;
  visit_at(tree, path, visitor);
}

Value transform(const Value& tree, const Replacer& replace, std::string path) {
  return transform_at(tree, path, replace);
}

std::string key_text(const Value& key, std::size_t index) {
  const Value& plain = key.plain();
  switch (plain.kind()) {
    case Kind::kNull: return "None";
    case Kind::kBool: return plain.truthy() ? "True" : "False";
    case Kind::kInt: return std::to_string(plain.integer());
    case Kind::kFloat: return text("{}", plain.number());
    case Kind::kString:
    case Kind::kBytes: return plain.str().substr(0, limits::kNameBytes + 1);
    case Kind::kClass: return plain.class_name().substr(0, limits::kNameBytes + 1);
    default: return std::to_string(index);
  }
}

const Value& TreeBuilder::map_at(const std::string& path) {
  if (path.empty()) return root_;
  if (const auto known = maps_.find(path); known != maps_.end()) return known->second;
  const std::size_t slash = path.rfind('/');
  const Value& parent = map_at(slash == std::string::npos ? "" : path.substr(0, slash));
  const std::string key = path.substr(slash + 1);
  if (parent[key].is_null()) parent.set(key, Value::map());
  if (!parent[key].is(Kind::kMap)) fail("{} would have to be both a value and a mapping of values", quote(path));
  return maps_[path] = parent[key];
}

void TreeBuilder::insert(std::string_view path, Value value) {
  if (!root_.is(Kind::kMap)) fail("{} cannot be placed: the checkpoint is not a mapping", quote(path));
  if (std::ranges::count(path, '/') > limits::kNesting) fail("{} nests deeper than {}", quote(path), limits::kNesting);
  if (maps_.contains(std::string(path))) fail("{} would have to be both a value and a mapping of values", quote(path));
  const std::size_t slash = path.rfind('/');
  const bool at_root = slash == std::string_view::npos || slash == 0;
  map_at(at_root ? "" : std::string(path.substr(0, slash)))
      .add(at_root ? path : path.substr(slash + 1), std::move(value));
}

}  // namespace tensorkeep
