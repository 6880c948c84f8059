#include "graph/handles.h"

#include <utility>

#include "core/limits.h"
#include "formats/tf/graph_fields.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

/// By position: of a node's inputs or outputs, or of a function's arguments or results.
using Positions = std::map<std::size_t, Replaced>;

struct Specialised {
  std::string name;
  Positions results;
};

class Rewriter {
 public:
  Rewriter(Graph& graph, const std::function<std::string(const std::string&)>& read_asset)
      : graph(graph), read_asset(read_asset) {}

  /// A copy of a function for callers that pass it these replaced arguments.
  const Specialised& specialise(const std::string& name, const Positions& arguments, int depth);

  Graph& graph;
  const std::function<std::string(const std::string&)>& read_asset;

 private:
  std::map<std::pair<std::string, Positions>, Specialised> copies_;
};

class BodyRewriter {
 public:
  BodyRewriter(Rewriter& rewriter, Body& body, int depth) : rewriter_(rewriter), body_(body), depth_(depth) {}

  /// By the name of a node or an argument.
  std::map<std::string, Positions> outputs;

  void run() {
    // Nodes may be in any order, and loops lead back, so what is replaced is followed until nothing more is.
    for (bool changed = true; std::exchange(changed, false);) {
      for (const Node& node : body_.nodes) {
        Positions results = results_of(node, inputs_of(node));
        if (results.empty() || outputs[node.name] == results) continue;
        outputs[node.name] = std::move(results);
        changed = true;
      }
    }
    for (Node& node : body_.nodes) {
      if (const Positions taken = inputs_of(node); !taken.empty())
        with_context(text("node {} ({})", quote(node.name), printable(node.op)), [&] { rewrite(node, taken); });
    }
    std::ranges::move(added_, std::back_inserter(body_.nodes));
    for (Node& node : body_.nodes) {
      for (Ref& input : node.inputs) respell(input);
    }
  }

  const Replaced* find(const Ref& ref) const {
    const auto node = ref.is_control ? outputs.end() : outputs.find(ref.node);
    return node != outputs.end() && node->second.contains(ref.index) ? &node->second.at(ref.index) : nullptr;
  }

  /// Within a function, an input names the output too, and that name goes with the op.
  void respell(Ref& ref) const {
    if (!ref.output_name.empty() && respelled_.contains(ref.node)) ref.output_name = "output";
  }

 private:
  static bool forwards(const Node& node) {
    return node.is({"Identity", "Switch", "Merge", "Enter", "Exit", "NextIteration", "StopGradient", "Snapshot"});
  }
  static bool is_loop(const Node& node) { return node.is({"While", "StatelessWhile"}); }
  static bool is_branch(const Node& node) { return node.is({"If", "StatelessIf", "Case", "StatelessCase"}); }
  static bool calls(const Node& node) {
    return is_loop(node) || is_branch(node) || node.is({"PartitionedCall", "StatefulPartitionedCall"});
  }

  Positions inputs_of(const Node& node) const {
    Positions taken;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (const Replaced* replaced = find(node.inputs[i])) taken[i] = *replaced;
    }
    return taken;
  }

  /// A conditional's first input is its condition, not an argument.
  static Positions arguments_of(const Node& node, const Positions& taken) {
    Positions arguments;
    for (const auto& [position, replaced] : taken) arguments[position - is_branch(node)] = replaced;
    return arguments;
  }

  Positions results_of(const Node& node, const Positions& taken) {
    if (taken.empty() || is_loop(node) || node.is({"IdentityN"})) return taken;
    const Replaced& first = taken.begin()->second;
    if (node.is({"Switch"})) return {{0, first}, {1, first}};
    if (forwards(node)) return {{0, first}};
    if (node.is({"ReadVariableOp"}) && !first.asset.empty()) return {{0, {.asset = first.asset}}};
    if (!calls(node) || node.callees().empty()) return {};
    return rewriter_.specialise(node.callees()[0], arguments_of(node, taken), depth_ + 1).results;
  }

  void rewrite(Node& node, const Positions& taken) {
    const Replaced& first = taken.begin()->second;
    // These describe a handle, which is a scalar.
    node.attributes.erase("_output_shapes");
    node.attributes.erase("_read_only_resource_inputs");
    if (calls(node) || node.is({"IdentityN"})) {
      rewrite_call(node, arguments_of(node, taken));
    } else if (forwards(node)) {
      if (first.type != 0) node.set_type("T", first.type);
    } else if (first.type != 0) {
      rewrite_variable_use(node, first.type);
    } else if (const std::string& asset = taken.rbegin()->second.asset; !asset.empty()) {
      rewrite_asset_use(node, asset, first);
    }
  }

  void rewrite_call(Node& node, const Positions& arguments) {
    const bool one_list = is_loop(node) || node.is({"IdentityN"});
    Positions results = one_list ? arguments : Positions();
    node.rename_callees([&](const std::string& key, const std::string& name) {
      const Specialised& copy = rewriter_.specialise(name, arguments, depth_ + 1);
      if (key != "cond") results = copy.results;
      return copy.name;
    });
    std::vector<Message> shapes = node.attribute("output_shapes").message(attr::kList).messages(attr::kShape);
    for (const auto& [position, replaced] : arguments) {
      if (replaced.type != 0) node.set_type_at(one_list ? "T" : "Tin", position, replaced.type);
    }
    for (const auto& [position, replaced] : results) {
      if (replaced.type != 0 && !one_list) node.set_type_at("Tout", position, replaced.type);
      if (position < shapes.size()) shapes[position] = shape_attribute(std::nullopt).message(attr::kShape);
    }
    Message list;
    for (const Message& shape : shapes) list.add_message(attr::kShape, shape);
    if (!shapes.empty()) node.attributes["output_shapes"] = Message().add_message(attr::kList, list);
  }

  void rewrite_variable_use(Node& node, std::int64_t type) {
    const std::int64_t index_type = node.type("Tindices");
    const std::int64_t out_type = node.type("out_type");
    respelled_.insert(node.name);
    if (node.is({"ReadVariableOp"})) {
      node.become("Identity", 1).set_type("T", type);
    } else if (node.is({"ResourceGather"})) {
      const std::int64_t batch_dims = node.integer("batch_dims", 0);
      added_.push_back(constant_node(node.name + "/frozen_axis", scalar_tensor(DType::kInt32, batch_dims)));
      // Within a loop or a conditional, a constant needs an edge that puts it there.
      if (depth_ == 0) added_.back().inputs.push_back({.node = node.input(1).node, .is_control = true});
      node.become("GatherV2", 2).set_type("Tparams", type).set_type("Tindices", index_type).set_type("Taxis", kInt32);
      node.inputs.insert(node.inputs.begin() + 2, Ref{added_.back().name, depth_ > 0 ? "output" : ""});
      if (batch_dims != 0) node.attributes["batch_dims"] = Message().add_integer(attr::kInt, batch_dims);
    } else if (node.is({"ResourceGatherNd"})) {
      node.become("GatherNd", 2).set_type("Tparams", type).set_type("Tindices", index_type);
    } else if (node.is({"VariableShape"})) {
      node.become("Shape", 1).set_type("T", type).set_type("out_type", out_type ? out_type : kInt32);
    } else if (node.is({"VarIsInitializedOp"})) {
      node.become_constant(scalar_tensor(DType::kBool, 1));
    } else if (node.is({"DisableCopyOnRead"})) {
      node.become("NoOp", 0);
    } else if (node.op.starts_with("Assign") || node.op.starts_with("Resource")) {
      fail(
          "it writes to a variable, so it cannot be frozen\n  hint: choose outputs that do not need it, or --set the "
          "switch that it is behind");
    } else {
      fail("it takes a variable in a way that cannot be frozen");
    }
  }

  void rewrite_asset_use(Node& node, const std::string& asset, const Replaced& table) {
    if (node.is({"ReadFile"})) {
      respelled_.insert(node.name);
      node.become_constant(make_string_tensor("", {}, {rewriter_.read_asset(asset)}));
    } else if (node.op.starts_with("InitializeTableFromTextFile")) {
      std::vector<Node> nodes =
          with_context(asset, [&] { return inline_vocabulary(node, table, rewriter_.read_asset(asset), depth_ > 0); });
      node = std::move(nodes.back());
      nodes.pop_back();
      std::ranges::move(nodes, std::back_inserter(added_));
    } else {
      fail("it reads the asset {} in a way that cannot be built into the graph", quote(asset));
    }
  }

  Rewriter& rewriter_;
  Body& body_;
  int depth_;
  std::vector<Node> added_;
  std::set<std::string> respelled_;
};

void retype(Message& argument, const Replaced& replaced) {
  if (replaced.type != 0)
    argument.remove(arg_def::kType)
        .remove(arg_def::kHandleData)
        .remove(arg_def::kFullType)
        .add_integer(arg_def::kType, replaced.type);
}

const Specialised& Rewriter::specialise(const std::string& name, const Positions& arguments, int depth) {
  if (const auto known = copies_.find({name, arguments}); known != copies_.end()) return known->second;
  if (depth > limits::kNesting / 8) fail("functions nest deeper than the limit of {}", limits::kNesting / 8);
  Function copy = graph.function(name);
  BodyRewriter body(*this, copy, depth);
  for (const auto& [position, replaced] : arguments) {
    if (position >= copy.arguments.size())
      damaged("the function {} is given more arguments than it takes", quote(name));
    body.outputs[copy.arguments[position].string(arg_def::kName)] = {{0, replaced}};
    retype(copy.arguments[position], replaced);
  }
  with_context("function " + quote(name), [&] { body.run(); });
  Specialised result{text("{}_frozen_{}", name, copies_.size())};
  for (std::size_t i = 0; i < copy.results.size(); ++i) {
    Ref& returned = copy.returns[copy.results[i].string(arg_def::kName)];
    if (const Replaced* replaced = body.find(returned)) retype(copy.results[i], result.results[i] = *replaced);
    body.respell(returned);
  }
  copy.rest.remove(function::kResourceIds)
      .edit_each(function::kAttributes,
                 [](const Message& attribute) { return attribute.string(kKey) != "_input_shapes"; })
      .edit_each(function::kArgumentAttributes,
                 [&](const Message& entry) { return !arguments.contains(entry.integer(kKey)); });
  graph.functions.emplace(result.name, std::move(copy));
  return copies_.emplace(std::pair(name, arguments), std::move(result)).first->second;
}

}  // namespace

void rewrite_consumers(Graph& graph, const std::map<std::string, Replaced>& replaced,
                       const std::function<std::string(const std::string&)>& read_asset) {
  Rewriter rewriter(graph, read_asset);
  BodyRewriter body(rewriter, graph, 0);
  for (const auto& [name, what] : replaced) body.outputs[name] = {{0, what}};
  body.run();
}

}  // namespace tensorkeep::tf
