#pragma once

#include <map>
#include <string>
#include <vector>

#include "tensorkeep/core/error.h"
#include "tensorkeep/core/model.h"
#include "tensorkeep/tasks/average.h"

namespace tensorkeep {

/// One graph to cut out by its tensors. With no inputs, they are the placeholders that the outputs need.
struct GraphSpec {
  std::string name;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

struct FreezeOptions {
  /// With neither of these two: the model's only signature, or for a SavedModel output, all of them.
  std::vector<std::string> signatures;
  std::vector<GraphSpec> graphs;
  /// Values for scalar placeholders, with 1 for true. By default those named like training switches are false, and a
  /// dropout's rate that has a default turns it off.
  std::map<std::string, double> switches;

  /// A checkpoint or a run to take the weights from, if not the model's own.
  std::string weights;
  /// `best`, `last` or `ema` average the run that `weights`, or else the model's path, names.
  AverageOptions choice;

  /// Writes a SavedModel, with a signature for each graph, rather than frozen graphs.
  bool saved_model = false;
  bool force = false;

  /// If set, the source and the result are run with it, and nothing is written unless they agree.
  ModelLoader check_with;
  /// A file of inputs for that; random ones if empty.
  std::string check_inputs;
  ModelOptions check_options;
};

struct FrozenGraph {
  std::string name;
  std::string path;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::size_t variables = 0;
  /// Whether the node "init_all_tables" must be run first.
  bool fills_tables = false;
  /// The largest absolute difference from the source's outputs, if it was checked.
  std::optional<double> difference;
};

/// The source and the result gave different outputs.
class CheckFailedError : public Error {
 public:
  using Error::Error;
};

/// Freezes a SavedModel, a .meta graph with its checkpoint, a run of those, or a graph file with `weights`.
/// One graph is written to `output`; several, or any with a folder for `output`, to NAME.pb in it.
std::vector<FrozenGraph> freeze(const std::string& model, const std::string& output, const FreezeOptions& options = {},
                                const Context& context = {});

Value to_value(const FrozenGraph& graph);

/// Whether a format's name is "savedmodel" rather than "graph". Throws Error for any other.
bool is_saved_model_format(std::string_view name);

/// What a runtime needs to load whatever `freeze` takes.
struct GraphLocation {
  std::string graph;
  /// Empty for a frozen graph, and for a SavedModel, which finds its own.
  std::string checkpoint;
  std::vector<std::string> likely_outputs;
};
GraphLocation locate_graph(const std::string& model, const Context& context = {});

}  // namespace tensorkeep
