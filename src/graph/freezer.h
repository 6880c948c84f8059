#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/tf/graph_file.h"
#include "graph/graph.h"
#include "graph/saved_values.h"
#include "tensorkeep/core/model.h"
#include "tensorkeep/core/observer.h"

namespace tensorkeep::tf {

inline constexpr std::string_view kInitTables = "init_all_tables";

/// The tensors at which a graph begins and ends. A port's name is a signature's key, or else the tensor's name.
struct Ends {
  std::string name;
  /// The graph is cut at these. Placeholders that the outputs need are added.
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::string method;
};

/// The ends of each signature, but for TensorFlow's own internal ones.
std::vector<Ends> signatures_of(const Message& meta_graph);

struct Cutting {
  const GraphFile& file;
  const Weights& weights;
  std::function<std::string(const std::string&)> read_asset;
  /// Values for scalar placeholders. Those named like training switches are false unless they are inputs.
  std::map<std::string, double> switches;
  Observer observer;
};

/// What inference needs of a graph.
struct Inference {
  Graph graph;
  std::vector<Ends> ends;
  /// Each variable that is left, and where its value came from.
  std::map<std::string, std::pair<SavedValue, Tensor>> variables;
  /// The placeholders that were given fixed values.
  std::map<std::string, Tensor> switches;
  bool fills_tables = false;
};

/// Prunes to `ends`, folds switches, and builds tables and assets in. With `freeze`, variables become constants.
/// Throws Error, naming the node, for what cannot be frozen, and MismatchError for a variable with no fitting value.
Inference cut_for_inference(const Cutting& cutting, std::vector<Ends> ends, bool freeze);

/// Throws Error, naming the largest node, if it passes protobuf's 2 GiB.
SourcePtr serialise(const Graph& graph);

}  // namespace tensorkeep::tf
