#include "graph/saved_model.h"

#include "formats/tf/checkpoint.h"
#include "formats/tf/graph_fields.h"
#include "formats/tf/protos.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

const char* const kFileName = "tensorkeep_saver/filename";
const char* const kRestoreAll = "tensorkeep_saver/restore_all";

Message map_entry(std::string key, const Message& value) {
  return Message().add_string(kKey, std::move(key)).add_message(kValue, value);
}

Message signature_of(const Ends& ends) {
  Message result;
  for (const auto& [field, ports] :
       {std::pair(signature::kInputs, &ends.inputs), std::pair(signature::kOutputs, &ends.outputs)}) {
    for (const Port& port : *ports) {
      if (!port.dtype) fail("the graph does not record the type of {}, which a signature needs", quote(port.tensor));
      Message info;
      info.add_string(tensor_info::kName, port.tensor)
          .add_integer(tensor_info::kDtype, code_of(*port.dtype).value_or(0));
      result.add_message(field, map_entry(port.name, info.add_bytes(tensor_info::kShape,
                                                                    shape_attribute(port.shape).bytes(attr::kShape))));
    }
  }
  return result.add_string(signature::kMethod, ends.method.empty() ? "tensorflow/serving/predict" : ends.method);
}

/// Adds the nodes that restore one variable from `key`, and returns its entry in the collection of variables.
Message add_restore(Graph& graph, const Node& variable, const std::string& key, Node& all) {
  const std::string stem = text("tensorkeep_saver/{}", all.inputs.size());
  const std::int64_t type = variable.type("dtype");
  const bool by_handle = variable.is({"VarHandleOp"});
  graph.nodes.push_back(constant_node(stem + "/key", make_string_tensor("", {1}, {key})));
  graph.nodes.push_back(constant_node(stem + "/slice", make_string_tensor("", {1}, {""})));
  graph.nodes.push_back({stem + "/restore",
                         "RestoreV2",
                         {{kFileName}, {stem + "/key"}, {stem + "/slice"}},
                         {{"dtypes", Message().add_message(attr::kList, Message().add_integer(attr::kType, type))}}});
  graph.nodes.push_back(
      Node{stem + "/assign", by_handle ? "AssignVariableOp" : "Assign", {{variable.name}, {stem + "/restore"}}}
          .set_type(by_handle ? "dtype" : "T", type));
  graph.nodes.push_back(Node{stem + "/read", by_handle ? "ReadVariableOp" : "Identity", {{variable.name}}}.set_type(
      by_handle ? "dtype" : "T", type));
  all.inputs.push_back({.node = stem + "/assign", .is_control = true});
  return Message()
      .add_string(variable_def::kName, variable.name + ":0")
      .add_string(variable_def::kInitializer, stem + "/assign")
      .add_string(variable_def::kSnapshot, stem + "/read:0")
      .add_integer(variable_def::kIsResource, by_handle);
}

}  // namespace

OutputPlan plan_saved_model(Inference inference, const std::string& folder) {
  Graph& graph = inference.graph;
  std::vector<Node> variables;
  std::ranges::copy_if(graph.nodes, std::back_inserter(variables), &Node::is_variable);
  Checkpoint values;
  Message listed;
  Node all{kRestoreAll, "NoOp"};
  for (const Node& variable : variables) {
    const auto& [saved, value] = inference.variables.at(variable.name);
    values.tensors.push_back(value);
    values.tensors.back().name = saved.slice.empty() ? saved.key : variable.name;
    listed.add_message(1, add_restore(graph, variable, values.tensors.back().name, all));
  }
  graph.nodes.push_back(constant_node(kFileName, make_string_tensor("", {}, {"variables"})));
  graph.nodes.push_back(std::move(all));

  Message meta;
  meta.add_message(meta_graph::kInfo, Message().add_string(meta_info::kTags, "serve"))
      .add_bytes(meta_graph::kGraph, serialise(graph));
  const std::string file_name = text("{}:0", kFileName);
  meta.add_message(meta_graph::kSaver, Message()
                                           .add_string(saver::kFileName, file_name)
                                           .add_string(saver::kSaveTensor, file_name)
                                           .add_string(saver::kRestoreOp, kRestoreAll)
                                           .add_integer(saver::kVersion, 2));
  meta.add_message(meta_graph::kCollections,
                   map_entry("variables", Message().add_message(collection::kBytesList, listed)));
  if (inference.fills_tables) {
    meta.add_message(
        meta_graph::kCollections,
        map_entry("saved_model_main_op",
                  Message().add_message(collection::kNodeList, Message().add_string(1, std::string(kInitTables)))));
  }
  for (const Ends& ends : inference.ends)
    meta.add_message(meta_graph::kSignatures, map_entry(ends.name, signature_of(ends)));

  OutputPlan plan = write_bundle(values, {join_path(folder, "variables/variables")});
  // An old fingerprint would describe the old model, and an old text form would be found first by some.
  plan.supersedes = [](const std::string& name) {
    return name == "fingerprint.pb" || name == "saved_model.pbtxt" || name == "keras_metadata.pb";
  };
  plan.add(
      join_path(folder, "saved_model.pb"),
      Layout(Message().add_integer(saved_model::kVersion, 1).add_message(saved_model::kMetaGraphs, meta).serialised()));
  return plan;
}

}  // namespace tensorkeep::tf
