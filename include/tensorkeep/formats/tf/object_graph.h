#pragma once

#include <cstddef>
#include <string>
#include <unordered_map>
#include <vector>

#include "tensorkeep/containers/protobuf.h"
#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep::tf {

inline constexpr std::string_view kObjectGraphKey = "_CHECKPOINTABLE_OBJECT_GRAPH";

/// Which Python object held which variable, in an object-based checkpoint.
class ObjectGraph {
 public:
  struct Edge {
    std::string name;
    std::size_t node;
  };
  struct Node {
    std::vector<Edge> children;
    std::vector<std::string> keys;
    std::vector<std::size_t> slots;
  };

  explicit ObjectGraph(std::string serialised);
  /// For tensors that have lost their graph: the tree that the parts of their names spell.
  static ObjectGraph from_names(const std::vector<std::string>& names);

  /// The root comes first.
  const std::vector<Node>& nodes() const { return nodes_; }

  /// By checkpoint key. A variable is the model's if the root reaches it through no optimizer and no metric. Its key
  /// does not tell: Keras 3 files a model's weights under "optimizer/_trainable_variables".
  std::unordered_map<std::string, Role> roles() const;

  /// The graph of a checkpoint that has only the tensors in `new_names`, renamed as it says.
  std::string rewritten(const std::unordered_map<std::string, std::string>& new_names) const;

  /// Finds another program's objects in this checkpoint, by walking both graphs along edges of the same name. Theirs
  /// may start anywhere near our root, as a model does under "model". Returns the key for each of their nodes, or "".
  /// Only their nodes that have keys are variables. Throws MismatchError if two places fit equally well.
  std::vector<std::string> locate(const std::vector<Node>& theirs, std::string_view likely_place = "model") const;

 private:
  ObjectGraph() = default;
  /// Which nodes hold, or lead to, a key that `counts`.
  std::vector<bool> leading_to(const std::function<bool(const std::string&)>& counts) const;

  Message message_;
  std::vector<Node> nodes_;
};

}  // namespace tensorkeep::tf
