#pragma once

#include "containers/protobuf_text.h"
#include "formats/format.h"
#include "tensorkeep/containers/protobuf.h"

namespace tensorkeep {

/// A graph on its own, usually a frozen one. Its tensors are its constants. Only read.
Format graph_format();

namespace tf {

/// A GraphDef, MetaGraphDef or SavedModel, binary or text.
struct GraphFile {
  /// A bare graph is wrapped in one. Of a SavedModel's, it is the one tagged "serve".
  Message meta_graph;
  bool is_saved_model = false;

  static std::optional<GraphFile> read(const Input& input);
  /// Throws Error if the file is not a graph.
  static GraphFile open(FileSystem& fs, const std::string& path);

  Message graph() const;
  /// The signatures; or, where there are none, the placeholders and likely outputs.
  Value describe() const;
  /// The numbers in Const nodes, those inside functions too.
  std::vector<Tensor> constants() const;
};

/// Nodes whose results nothing uses, but for those that only train, save or log.
std::vector<std::string> likely_outputs(const Message& graph);
/// For a hint: those, after what a training graph compares with its labels.
std::string suggest_outputs(const Message& graph);

/// The saved_model.pb or .pbtxt in a folder.
std::optional<std::string> find_saved_model(FileSystem& fs, const std::string& folder);

/// For reading the text form.
const Schema& graph_schema();

}  // namespace tf
}  // namespace tensorkeep
