#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace tensorkeep::tf {

/// Where in a checkpoint a value lies.
struct SavedValue {
  std::string key;
  /// For a part of a partitioned variable, as TensorFlow spells it: "200 2 100,100:0,2". Else empty.
  std::string slice;
};

/// What the graph's own restore op gives each variable (one value) and each mutable table (keys, then values).
/// Node names do not tell: in TensorFlow 2 they have nothing to do with the keys.
std::map<std::string, std::vector<SavedValue>> trace_restore(const Graph& graph, const std::string& restore_op);

/// A SavedModel of Keras 3 objects restores copies of the variables that its functions read. Adds the originals.
void trace_copied_variables(const Graph& graph, std::map<std::string, std::vector<SavedValue>>& traced);

/// The part of `whole` that `saved` names.
Tensor slice_of(const Tensor& whole, const SavedValue& saved);

/// The weights of a training checkpoint, under the keys that a graph's own checkpoint has.
class Weights {
 public:
  /// `own` may be null, for a graph that comes with no checkpoint.
  Weights(Checkpoint chosen, const Checkpoint* own);

  /// Null if there is none.
  const Tensor* find(const std::string& key) const;
  const Checkpoint& checkpoint() const { return chosen_; }

 private:
  Checkpoint chosen_;
  std::map<std::string, std::size_t> by_key_;
};

}  // namespace tensorkeep::tf
