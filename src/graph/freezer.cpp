#include "graph/freezer.h"

#include <bit>
#include <cmath>

#include "core/numbers.h"
#include "core/pattern.h"
#include "formats/tf/graph_fields.h"
#include "formats/tf/protos.h"
#include "graph/handles.h"
#include "graph/training.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

bool is_table(const Node& node) {
  return contains(node.op, "HashTable") && node.data_inputs() <= 2 && node.attributes.contains("key_dtype");
}

std::vector<Port> ports_of(const Message& signature, int field) {
  std::vector<Port> ports;
  for (const Message& entry : signature.messages(field)) {
    const Message info = entry.message(kValue);
    const Message shape = info.message(tensor_info::kShape);
    const bool known = info.has(tensor_info::kShape) && !shape.integer(kUnknownRank);
    ports.push_back({entry.string(kKey), dtype_from(info.integer(tensor_info::kDtype)),
                     known ? std::optional(read_shape(shape)) : std::nullopt, info.string(tensor_info::kName)});
  }
  std::ranges::sort(ports, {}, &Port::name);
  return ports;
}

/// The file name of each asset, by the node that is fed its path.
std::map<std::string, std::string> assets_of(const Message& meta_graph) {
  std::vector<Message> assets = meta_graph.messages(meta_graph::kAssets);
  const Message collection = meta_graph.find_in_map(meta_graph::kCollections, "saved_model_assets").value_or(Message());
  for (const Message& any : collection.message(collection::kAnyList).messages(1)) assets.push_back(any.message(2));
  std::map<std::string, std::string> files;
  for (const Message& asset : assets)
    files[Ref::parse(asset.message(1).string(tensor_info::kName)).node] = asset.string(2);
  return files;
}

/// The ops that a loader runs after restoring.
std::vector<std::string> start_up_ops(const Message& meta_graph) {
  std::vector<std::string> ops;
  for (const Port& port :
       ports_of(meta_graph.find_in_map(meta_graph::kSignatures, "__saved_model_init_op").value_or(Message()),
                signature::kOutputs)) {
    ops.push_back(Ref::parse(port.tensor).node);
  }
  for (const char* name : {"saved_model_main_op", "legacy_init_op", "table_initializer"}) {
    const Message collection = meta_graph.find_in_map(meta_graph::kCollections, name).value_or(Message());
    for (const std::string& op : collection.message(collection::kNodeList).strings(1))
      ops.push_back(Ref::parse(op).node);
  }
  return ops;
}

void refuse_unfreezable(const Body& body, const Graph& graph, bool freeze, std::set<std::string>& seen) {
  static const Pattern kWrites(
      R"((Assign(Add|Sub)?|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|(Sparse)?Apply\w+|CountUpTo|StridedSliceAssign)$)");
  static const Pattern kOutside(R"((Eager)?PyFunc|Queue(Dequeue|Size)|IteratorGetNext|ReaderRead)");
  for (const Node& node : body.nodes) {
    const auto refuse = [&](const char* why) { fail("node {} ({}) {}", quote(node.name), printable(node.op), why); };
    if (freeze && kWrites.match(node.op))
      refuse(
          "writes to a variable, so it cannot be frozen\n  hint: choose outputs that do not need it, or --set the "
          "switch that it is behind");
    if (kOutside.match(node.op))
      refuse("needs Python code or an input pipeline\n  hint: cut the graph after it with --inputs");
    if (&body != &graph && node.is_variable()) refuse("makes a variable inside a function, which cannot be frozen");
    for (const std::string& callee : node.callees()) {
      if (graph.functions.contains(callee) && seen.insert(callee).second)
        refuse_unfreezable(graph.function(callee), graph, freeze, seen);
    }
  }
}

Tensor value_for(const Node& placeholder, double value) {
  const DType dtype = dtype_from(placeholder.type("dtype")).value_or(DType::kVariant);
  const bool is_scalar = placeholder.output_shape(0).value_or(Shape()).empty();
  const bool is_whole = std::fabs(value) < 0x1p31 && value == std::floor(value);
  const bool fits =
      dtype == DType::kBool ? value == 0 || value == 1 : is_float(dtype) || (is_integer(dtype) && is_whole);
  if (!placeholder.op.starts_with("Placeholder") || !is_scalar || !fits)
    fail("{} is not a placeholder for one such value, so it cannot be set", quote(placeholder.name));
  if (!is_float(dtype)) return scalar_tensor(dtype, static_cast<std::int64_t>(value));
  const Tensor wide = scalar_tensor(DType::kFloat64, std::bit_cast<std::int64_t>(value));
  return {.dtype = dtype, .source = converted(wide.source, wide.dtype, dtype, quote(placeholder.name))};
}

class Cutter {
 public:
  Cutter(const Cutting& cutting, std::vector<Ends> ends)
      : cutting_(cutting),
        meta_graph_(cutting.file.meta_graph),
        result_{Graph(cutting.file.graph()), std::move(ends)},
        graph_(result_.graph),
        assets_(assets_of(meta_graph_)) {
    saved_ = trace_restore(graph_, meta_graph_.message(meta_graph::kSaver).string(saver::kRestoreOp));
    // TensorFlow 2 keeps an asset's path in a variable that no checkpoint has.
    for (Node& node : graph_.nodes) {
      if (!node.is({"AssignVariableOp"}) || !assets_.contains(node.input(1).node)) continue;
      assets_[node.input(0).node] = assets_[node.input(1).node];
      node.become("NoOp", 0);
    }
    if (meta_graph_.has(meta_graph::kObjects)) trace_copied_variables(graph_, saved_);
  }

  Inference run(bool freeze) {
    cut_at_inputs();
    fold();
    detach_statistics_updates(graph_);
    add_table_initialisers();
    graph_.keep_only(graph_.needed_for(roots()));
    std::set<std::string> seen;
    refuse_unfreezable(graph_, graph_, freeze, seen);
    rewrite_consumers(graph_, replace_sources(freeze), cutting_.read_asset);
    const std::vector<std::string> kept = roots();
    if (freeze) splice_out_identities(graph_, {kept.begin(), kept.end()});
    graph_.keep_only(graph_.needed_for(kept));
    if (const auto stuck = stuck_in_training(graph_); !stuck.empty()) {
      cutting_.observer.note(
          text("the source graph was built for training, so {} will act as in training; for inference, freeze a graph "
               "built for that, with --weights",
               some_of(stuck)));
    }
    for (Ends& ends : result_.ends) describe(ends);
    if (freeze) {
      label_inputs(result_.ends[0]);
      label_outputs(result_.ends[0]);
    }
    return std::move(result_);
  }

 private:
  Node& node_of(const std::string& tensor) {
    const std::string name = Ref::parse(tensor).node;
    const auto found = std::ranges::find(graph_.nodes, name, &Node::name);
    if (name.empty())
      fail(
          "a signature with sparse or ragged tensors cannot be used by its name\n  hint: name their parts with "
          "--inputs and --outputs");
    if (found == graph_.nodes.end())
      fail("the graph has no node {}\n  hint: of outputs, {}", quote(name), suggest_outputs(cutting_.file.graph()));
    return *found;
  }

  std::vector<std::string> roots() const {
    std::vector<std::string> names;
    for (const Ends& ends : result_.ends) {
      for (const auto* ports : {&ends.inputs, &ends.outputs}) {
        for (const Port& port : *ports) names.push_back(Ref::parse(port.tensor).node);
      }
    }
    if (result_.fills_tables) names.emplace_back(kInitTables);
    return names;
  }

  void cut_at_inputs() {
    for (const Ends& ends : result_.ends) {
      for (const Port& port : ends.outputs) node_of(port.tensor);
      for (const Port& port : ends.inputs) {
        Node& node = node_of(port.tensor);
        const Ref ref = Ref::parse(port.tensor);
        if (node.op.starts_with("Placeholder")) continue;
        const std::int64_t type = port.dtype ? code_of(*port.dtype).value_or(0) : node.output_type(ref.index);
        if (type == 0)
          fail("the graph does not record the type of {}, so it cannot become an input", quote(port.tensor));
        Node placeholder{ref.index == 0 ? ref.node : text("{}_{}", ref.node, ref.index), "Placeholder"};
        placeholder.set_type("dtype", type).attributes["shape"] =
            shape_attribute(port.shape ? port.shape : node.output_shape(ref.index));
        replace_with(ref, std::move(placeholder));
      }
    }
  }

  /// A placeholder has one output, so a node's later outputs become placeholders with names of their own.
  void replace_with(const Ref& tensor, Node placeholder) {
    const std::string spelled = tensor.tensor();
    for (Node& node : graph_.nodes) {
      for (Ref& input : node.inputs) {
        if (!input.is_control && input.node == tensor.node && input.index == tensor.index) input = {placeholder.name};
      }
    }
    for (Ends& ends : result_.ends) {
      for (Port& port : ends.inputs) {
        if (Ref::parse(port.tensor).tensor() == spelled) port.tensor = placeholder.name + ":0";
      }
    }
    cut_.push_back(std::move(placeholder));
  }

  void fold() {
    // Only now, as replacing a node would have hidden the types of its other outputs.
    for (Node& placeholder : cut_) {
      std::erase_if(graph_.nodes, [&](const Node& node) { return node.name == placeholder.name; });
      graph_.nodes.push_back(std::move(placeholder));
    }
    const std::vector<std::string> named = roots();
    const std::set<std::string> needed = graph_.needed_for(named);
    for (const auto& [name, value] : cutting_.switches) {
      const Node& node = node_of(name);
      Tensor fixed = value_for(node, value);
      if (needed.contains(node.name)) result_.switches[node.name] = std::move(fixed);
    }
    const std::map<std::string, double> dropouts = defaults_that_drop_out(graph_);
    for (const Node& node : graph_.nodes) {
      if (!needed.contains(node.name) || result_.switches.contains(node.name) ||
          std::ranges::count(named, node.name) > 0)
        continue;
      if (is_training_switch(node)) {
        result_.switches[node.name] = value_for(node, 0);
        cutting_.observer.note(
            text("fixed the training switch {} at false; --inputs keeps it as an input", quote(node.name)));
      } else if (dropouts.contains(node.name)) {
        result_.switches[node.name] = value_for(node, dropouts.at(node.name));
        cutting_.observer.note(text("fixed {} at {}, which turns its dropout off; --inputs keeps it as an input",
                                    quote(node.name), dropouts.at(node.name)));
      }
    }
    std::vector<Ref> outputs;
    for (const Ends& ends : result_.ends) {
      for (const Port& port : ends.outputs) outputs.push_back(Ref::parse(port.tensor));
    }
    fold_switches(graph_, result_.switches, outputs);
    auto output = outputs.begin();
    for (Ends& ends : result_.ends) {
      for (Port& port : ends.outputs) port.tensor = (output++)->tensor();
      std::erase_if(ends.inputs,
                    [&](const Port& port) { return result_.switches.contains(Ref::parse(port.tensor).node); });
    }
  }

  void add_table_initialisers() {
    const std::set<std::string> needed = graph_.needed_for(roots());
    const std::set<std::string> start_up = graph_.needed_for(start_up_ops(meta_graph_));
    std::set<std::string> tables;
    std::vector<Node> added;
    Node all{std::string(kInitTables), "NoOp"};
    for (const Node& node : graph_.nodes) {
      const bool makes_resource = is_table(node) || (node.op.ends_with("PartitionedCall") && node.data_inputs() == 0 &&
                                                     node.output_type(0) == kResource);
      if (!needed.contains(node.name) || !makes_resource) continue;
      tables.insert(node.name);
      if (!saved_.contains(node.name)) continue;
      add_import(node, added);
      all.inputs.push_back({.node = added.back().name, .is_control = true});
    }
    for (const Node& node : graph_.nodes) {
      // A graph on its own has no collections, so there the op tells.
      const bool initialises =
          start_up.empty() ? node.op.starts_with("InitializeTable") ||
                                 (node.op.starts_with("LookupTableImport") && !saved_.contains(node.input(0).node))
                           : start_up.contains(node.name) && !needed.contains(node.name);
      if (initialises && std::ranges::any_of(node.inputs, [&](const Ref& input) {
            return !input.is_control && tables.contains(input.node);
          })) {
        all.inputs.push_back({.node = node.name, .is_control = true});
      }
    }
    if (all.inputs.empty()) return;
    result_.fills_tables = true;
    std::erase_if(graph_.nodes, [](const Node& node) { return node.name == kInitTables; });
    std::ranges::move(added, std::back_inserter(graph_.nodes));
    graph_.nodes.push_back(std::move(all));
  }

  /// A mutable table's content lies in the checkpoint.
  void add_import(const Node& table, std::vector<Node>& added) const {
    Node import{table.name + "/frozen_import",
                table.op.ends_with("V2") ? "LookupTableImportV2" : "LookupTableImport",
                {{table.name}}};
    for (const SavedValue& saved : saved_.at(table.name)) {
      added.push_back(constant_node(text("{}/frozen_{}", table.name, import.inputs.size()), value_of(table, saved)));
      import.set_type(import.inputs.size() == 1 ? "Tin" : "Tout", added.back().type("dtype"))
          .inputs.push_back({added.back().name});
    }
    added.push_back(std::move(import));
  }

  const Tensor& value_of(const Node& node, const SavedValue& saved) const {
    const Tensor* whole = cutting_.weights.find(saved.key);
    if (!whole) {
      fail<MismatchError>("the outputs need the variable {}{}, and {} has no value for it", quote(node.name),
                          saved.key == node.name ? "" : text(" ({})", quote(saved.key)),
                          cutting_.weights.checkpoint().path);
    }
    return *whole;
  }

  Tensor fitted_value(const Node& variable, const SavedValue& saved) const {
    Tensor value = slice_of(value_of(variable, saved), saved);
    const DType dtype = dtype_from(variable.type("dtype")).value_or(DType::kVariant);
    const Message declared = variable.attribute("shape").message(attr::kShape);
    const Shape shape = read_shape(declared);
    // For the oldest op, an empty shape is an unknown one.
    const bool any_shape = declared.integer(kUnknownRank) || (variable.is({"Variable"}) && shape.empty());
    const bool fits = any_shape || std::ranges::equal(shape, value.shape, [](std::int64_t wanted, std::int64_t given) {
                        return wanted < 0 || wanted == given;
                      });
    if (!fits || (dtype != value.dtype && !(is_float(dtype) && is_float(value.dtype)))) {
      fail<MismatchError>("the variable {} is {} {}, but {} has {} as {} {}", quote(variable.name), name_of(dtype),
                          to_string(shape), cutting_.weights.checkpoint().path, quote(value.name), name_of(value.dtype),
                          to_string(value.shape));
    }
    value.source = converted(value.source, value.dtype, dtype, "tensor " + quote(value.name));
    value.dtype = dtype;
    return value;
  }

  std::map<std::string, Replaced> replace_sources(bool freeze) {
    std::map<std::string, Replaced> replaced;
    for (Node& node : graph_.nodes) {
      const bool by_handle = node.is({"VarHandleOp"});
      if (assets_.contains(node.name)) {
        replaced[node.name] = {.type = by_handle ? kString : 0, .asset = assets_[node.name]};
        node.become_constant(make_string_tensor("", {}, {assets_[node.name]}));
      } else if (node.is_variable()) {
        const SavedValue saved = saved_.contains(node.name) ? saved_[node.name][0] : SavedValue{node.name};
        const Tensor value = fitted_value(node, saved);
        result_.variables[node.name] = {saved, value};
        if (freeze && by_handle) replaced[node.name] = {.type = node.type("dtype")};
        if (freeze) node.become_constant(value);
      } else if (is_table(node)) {
        replaced[node.name] = {.key_type = node.type("key_dtype"), .value_type = node.type("value_dtype")};
      } else if (freeze &&
                 node.is({"RefIdentity", "RefSwitch", "RefMerge", "RefEnter", "RefExit", "RefNextIteration"})) {
        node.op.erase(0, 3);
      }
    }
    return replaced;
  }

  /// A signature's "features" is the node "encoder_features". TensorFlow passes over attributes that start with "_".
  void label_inputs(const Ends& ends) {
    for (const Port& port : ends.inputs) {
      Node& node = node_of(port.tensor);
      if (port.name != node.name && port.name != port.tensor)
        node.attributes["_input_name"] = Message().add_string(attr::kString, port.name);
    }
  }

  /// A frozen graph has no signature, so where there are several outputs, nodes with their names tell them apart.
  void label_outputs(const Ends& ends) {
    static const Pattern kNodeName(R"([A-Za-z0-9][\w./-]*$)");
    for (const Port& port : ends.outputs) {
      const bool is_free = std::ranges::find(graph_.nodes, port.name, &Node::name) == graph_.nodes.end();
      if (ends.outputs.size() == 1 || !is_free || !port.dtype || !kNodeName.match(port.name)) continue;
      Node label{port.name, "Identity", {Ref::parse(port.tensor)}};
      graph_.nodes.push_back(label.set_type("T", code_of(*port.dtype).value_or(0)));
    }
  }

  void describe(Ends& ends) {
    std::vector<std::string> outputs;
    outputs.reserve(ends.outputs.size());
    for (const Port& port : ends.outputs) outputs.push_back(Ref::parse(port.tensor).node);
    const std::set<std::string> needed = graph_.needed_for(outputs);
    for (const Node& node : graph_.nodes) {
      const auto is_this = [&](const Port& port) { return Ref::parse(port.tensor).node == node.name; };
      if (node.is({"Placeholder", "PlaceholderV2"}) && needed.contains(node.name) &&
          std::ranges::none_of(ends.inputs, is_this)) {
        ends.inputs.push_back({.name = node.name, .tensor = node.name});
      }
    }
    // Before version 22, an empty shape meant an unknown one.
    const bool old = Message(graph_.versions).integer(1) < 22;
    for (auto* ports : {&ends.inputs, &ends.outputs}) {
      for (Port& port : *ports) {
        const Ref ref = Ref::parse(port.tensor);
        const Node& node = node_of(port.tensor);
        port.tensor = ref.tensor();
        if (!port.dtype) port.dtype = dtype_from(node.output_type(ref.index));
        if (!port.shape && !(old && node.output_shape(ref.index) == Shape())) port.shape = node.output_shape(ref.index);
      }
    }
  }

  const Cutting& cutting_;
  const Message& meta_graph_;
  Inference result_;
  Graph& graph_;
  std::map<std::string, std::string> assets_;
  std::map<std::string, std::vector<SavedValue>> saved_;
  std::vector<Node> cut_;
};

}  // namespace

std::vector<Ends> signatures_of(const Message& meta_graph) {
  std::vector<Ends> all;
  for (const Message& entry : meta_graph.messages(meta_graph::kSignatures)) {
    const Message one = entry.message(kValue);
    if (!entry.string(kKey).starts_with("__saved_model"))
      all.push_back({entry.string(kKey), ports_of(one, signature::kInputs), ports_of(one, signature::kOutputs),
                     one.string(signature::kMethod)});
  }
  std::ranges::sort(all, {}, &Ends::name);
  return all;
}

Inference cut_for_inference(const Cutting& cutting, std::vector<Ends> ends, bool freeze) {
  return Cutter(cutting, std::move(ends)).run(freeze);
}

SourcePtr serialise(const Graph& graph) {
  SourcePtr bytes = graph.to_message().serialised();
  if (bytes->size() <= INT32_MAX) return bytes;
  const auto size_of_node = [](const Node& node) { return node.attribute("value").serialised()->size(); };
  const Node& largest = *std::ranges::max_element(graph.nodes, {}, size_of_node);
  fail(
      "the graph would take {}, which passes protobuf's limit of 2 GiB; its largest node is {}, with {}\n  hint: --to "
      "savedmodel has no such limit",
      human_size(bytes->size()), quote(largest.name), human_size(size_of_node(largest)));
}

}  // namespace tensorkeep::tf
