#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>

#include "tensorkeep/core/value.h"

// Walks over a Value. A path is the keys and list indices down to a value, joined by "/". An object's attributes
// count as its keys, and the arguments that built it lie under "args".

namespace tensorkeep {

/// Calls `visitor` on every value, parents first. It returns whether to go into that value's children.
void visit(const Value& tree, const std::function<bool(const Value& value, const std::string& path)>& visitor);

/// A deep copy in which `replace` has had its say on every value, parents first. It returns the value to put there,
/// or nothing to go on into the children. `path` is where `tree` itself lies.
using Replacer = std::function<std::optional<Value>(const Value& value, const std::string& path)>;
Value transform(const Value& tree, const Replacer& replace, std::string path = {});

/// How a map's key is spelled in a path. `index` stands in for keys that have no spelling, such as tuples.
std::string key_text(const Value& key, std::size_t index);

/// Builds nested maps out of paths.
class TreeBuilder {
 public:
  explicit TreeBuilder(Value root = Value::map()) : root_(std::move(root)) {}

  /// Throws Error if something that is not a map is in the way.
  void insert(std::string_view path, Value value);
  const Value& root() const { return root_; }

 private:
  const Value& map_at(const std::string& path);

  Value root_;
  std::unordered_map<std::string, Value> maps_;
};

}  // namespace tensorkeep
