#include "graph/training.h"

#include <utility>

#include "core/numbers.h"
#include "core/pattern.h"
#include "formats/tf/graph_fields.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

class SwitchFolder {
 public:
  explicit SwitchFolder(Graph& graph) : graph_(graph), index_(graph.by_name()) {}

  void fold(std::vector<Ref>& outputs) {
    for (const Node& node : graph_.nodes) {
      const auto taken = node.is({"Switch", "RefSwitch"}) ? known(node.input(1)) : std::nullopt;
      if (taken) live_outputs_[node.name] = *taken;
    }
    find_dead();
    for (const Ref& output : outputs) {
      if (is_dead(output)) fail("the output {} is computed only when training", quote(output.tensor()));
    }
    std::set<std::string> index_is_used;
    for (const Node& node : graph_.nodes) {
      for (const Ref& input : node.inputs) {
        if (input.index > 0 && !dead_.contains(node.name)) index_is_used.insert(input.node);
      }
    }
    // Conditions are looked up before any of the nodes that carry them changes.
    for (Node& node : graph_.nodes) {
      if (const auto taken = node.is({"If", "StatelessIf"}) ? known(node.input(0)) : std::nullopt)
        call_branch(node, *taken);
    }
    for (Node& node : graph_.nodes) {
      if (!dead_.contains(node.name)) rewire(node, index_is_used.contains(node.name));
    }
    for (Ref& output : outputs) output.index = live_outputs_.contains(output.node) ? 0 : output.index;
  }

 private:
  /// The value of a boolean that no input can change.
  std::optional<bool> known(Ref ref) const {
    bool negated = false;
    for (std::size_t steps = 0; steps < index_.size() && index_.contains(ref.node); ++steps) {
      const Node& node = *index_.at(ref.node);
      if (node.is({"Const"})) {
        if (node.type("dtype") != kBool || node.constant().count() != 1) break;
        return (read_all(*node.constant().source)[0] != 0) != negated;
      }
      const bool passes = node.is({"Identity", "Squeeze", "Switch", "Enter", "LogicalNot"}) ||
                          (node.is({"Cast"}) && node.type("SrcT") == kBool);
      if (!passes) break;
      negated = negated != node.is({"LogicalNot"});
      ref = node.input(0);
    }
    return std::nullopt;
  }

  bool is_dead(const Ref& ref) const {
    const auto folded = live_outputs_.find(ref.node);
    return dead_.contains(ref.node) ||
           (!ref.is_control && folded != live_outputs_.end() && ref.index != folded->second);
  }

  void find_dead() {
    const auto dead = [&](const Ref& ref) { return is_dead(ref); };
    // A loop's Merge lives or dies with its Enter alone.
    const auto gives_nothing = [&](const Ref& ref) {
      return ref.is_control || is_dead(ref) ||
             (index_.contains(ref.node) && index_.at(ref.node)->op.ends_with("NextIteration"));
    };
    for (bool changed = !live_outputs_.empty(); std::exchange(changed, false);) {
      for (const Node& node : graph_.nodes) {
        const bool dies = node.is({"Merge", "RefMerge"}) ? std::ranges::all_of(node.inputs, gives_nothing)
                                                         : std::ranges::any_of(node.inputs, dead);
        changed = (dies && dead_.insert(node.name).second) || changed;
      }
    }
  }

  static void call_branch(Node& node, bool taken) {
    node.attributes = {{"Tin", node.attribute("Tin")},
                       {"Tout", node.attribute("Tout")},
                       {"f", node.attribute(taken ? "then_branch" : "else_branch")}};
    node.op = node.is({"If"}) ? "StatefulPartitionedCall" : "PartitionedCall";
    node.inputs.erase(node.inputs.begin());
  }

  void rewire(Node& node, bool index_is_used) const {
    const std::int64_t type = node.type("T");
    if (node.is({"Merge", "RefMerge"}) &&
        std::ranges::any_of(node.inputs, [&](const Ref& ref) { return is_dead(ref); })) {
      if (index_is_used) fail("node {} tells which branch ran, so its condition cannot be folded", quote(node.name));
      std::erase_if(node.inputs, [&](const Ref& ref) { return is_dead(ref); });
      node.attributes["N"] = Message().add_integer(attr::kInt, static_cast<std::int64_t>(node.data_inputs()));
      if (node.data_inputs() == 1) node.become("Identity", 1).set_type("T", type);
    }
    for (Ref& input : node.inputs) input.index = live_outputs_.contains(input.node) ? 0 : input.index;
    if (!live_outputs_.contains(node.name)) return;
    // Within another conditional, the condition is also what says whether this branch runs at all.
    const Ref condition = node.input(1);
    node.become("Identity", 1).set_type("T", type);
    if (is_gated(condition)) node.inputs.push_back({.node = condition.node, .is_control = true});
  }

  bool is_gated(Ref ref) const {
    while (index_.contains(ref.node) && !index_.at(ref.node)->inputs.empty()) {
      const Node& node = *index_.at(ref.node);
      if (node.inputs.size() > 1 || node.inputs[0].is_control || node.is({"Enter"})) return true;
      ref = node.inputs[0];
    }
    return false;
  }

  Graph& graph_;
  std::unordered_map<std::string_view, Node*> index_;
  std::map<std::string, int> live_outputs_;
  std::set<std::string> dead_;
};

/// tf.nn.dropout compares noise with its rate; before TensorFlow 1.13 it added noise to the probability of keeping.
/// Under a name of the user's, it shows by making that noise itself, and by scaling what it keeps.
bool draws_dropout_mask(const Node& node, const auto& index) {
  static const Pattern kMask(R"((.*/)(GreaterEqual|add)$)");
  static const Pattern kUsualName(R"((^|/)dropout(_\d+)?/$)");
  const auto parts = node.data_inputs() == 2 ? kMask.match(node.name) : std::nullopt;
  if (!parts) return false;
  const std::string scope((*parts)[1]);
  if (kUsualName.search(scope)) return true;
  const auto has = [&](const char* name) { return index.contains(scope + name); };
  const std::string& noise = node.input(node.is({"GreaterEqual"}) ? 0 : 1).node;
  return noise.starts_with(scope) && contains(noise, "random_uniform") && (node.is({"GreaterEqual"}) || has("Floor")) &&
         (has("RealDiv") || has("Mul") || has("truediv") || has("div"));
}

std::optional<double> constant_number(const Node& node) {
  if (!node.is({"Const"})) return std::nullopt;
  Tensor value = node.constant();
  if (!is_float(value.dtype) || value.count() != 1) return std::nullopt;
  value.source = converted(value.source, value.dtype, DType::kFloat64, node.name);
  return value.values<double>()[0];
}

}  // namespace

bool is_training_switch(const Node& node) {
  static const Pattern kName(
      R"((?i)(^|[/_])(is_?)?(train(ing|able)?|learning_phase|phase)(_(phase|flag|mode|ph|pl|placeholder))?(_\d+)?$)");
  // Of "test_phase" or "not_training", false is the value that trains.
  static const Pattern kOpposite(
      R"((?i)(^|[/_])(is)?(test(ing)?|eval\w*|val|valid\w*|infer\w*|predict\w*|deploy\w*|serving|not?|non|skip|stop|freeze|disable)_[^/]*$)");
  return node.op.starts_with("Placeholder") && node.type("dtype") == kBool &&
         node.output_shape(0).value_or(Shape()).empty() && kName.search(node.name) && !kOpposite.search(node.name);
}

std::vector<std::string> stuck_in_training(const Graph& graph) {
  static const Pattern kBatchNorm(R"((?i)batch_?norm\w*/|(^|[/_])bn[\w.]*/)");
  const auto index = graph.by_name();
  const auto is_constant = [&](const Ref& ref) {
    return index.contains(ref.node) && index.at(ref.node)->is({"Const"}) && index.at(ref.node)->inputs.empty();
  };
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) {
    // Behind a switch that is still an input, no weight or rate is a bare constant.
    const bool normalises =
        node.op.starts_with("FusedBatchNorm") && kBatchNorm.search(node.name) &&
        (!node.attributes.contains("is_training") || node.attribute("is_training").integer(attr::kBool));
    if ((normalises || draws_dropout_mask(node, index)) && std::ranges::any_of(node.inputs, is_constant))
      names.push_back(node.name);
  }
  return names;
}

std::map<std::string, double> defaults_that_drop_out(const Graph& graph) {
  const auto index = graph.by_name();
  const auto node_at = [&](const Ref& ref) { return index.contains(ref.node) ? index.at(ref.node) : nullptr; };
  const auto number_at = [&](const Ref& ref) { return node_at(ref) ? constant_number(*node_at(ref)) : std::nullopt; };
  std::map<std::string, double> found;
  for (const Node& mask : graph.nodes) {
    if (!draws_dropout_mask(mask, index)) continue;
    const bool takes_rate = mask.is({"GreaterEqual"});
    double off = takes_rate ? 0 : 1;
    const Node* node = node_at(mask.input(takes_rate ? 1 : 0));
    for (std::size_t steps = 0; node && steps < index.size(); ++steps) {
      if (node->is({"Sub"}) && number_at(node->input(0)) == 1) {
        off = 1 - off;
        node = node_at(node->input(1));
      } else if (node->is({"Identity", "Cast", "Enter"})) {
        node = node_at(node->input(0));
      } else {
        break;
      }
    }
    if (node && node->is({"PlaceholderWithDefault"}) && number_at(node->input(0)).value_or(off) != off)
      found[node->name] = off;
  }
  return found;
}

void fold_switches(Graph& graph, const std::map<std::string, Tensor>& values, std::vector<Ref>& outputs) {
  for (Node& node : graph.nodes) {
    if (values.contains(node.name)) node.become_constant(values.at(node.name));
  }
  SwitchFolder(graph).fold(outputs);
}

void detach_statistics_updates(Graph& graph) {
  static const Pattern kUpdate(R"((^|/)AssignMovingAvg(_\d+)?(/|$))");
  static const Pattern kStatistic(R"(moving_(mean|variance|stddev)|ExponentialMovingAverage)");
  std::set<std::string> updates;
  for (const Node& node : graph.nodes) {
    if (node.op.starts_with("Assign") && node.data_inputs() > 0 &&
        (kUpdate.search(node.name) || kStatistic.search(node.input(0).node)))
      updates.insert(node.name);
  }
  for (Node& node : graph.nodes)
    std::erase_if(node.inputs, [&](const Ref& input) { return input.is_control && updates.contains(input.node); });
}

void splice_out_identities(Graph& graph, const std::set<std::string>& kept) {
  std::map<std::string, Ref> bypass;
  for (const Node& node : graph.nodes) {
    if (node.is({"Identity", "StopGradient", "CheckNumerics"}) && node.inputs.size() == 1 && !kept.contains(node.name))
      bypass[node.name] = node.input(0);
  }
  for (const Node& node : graph.nodes) {
    for (const Ref& input : node.inputs) {
      // TensorFlow's importer expects the shape of a loop's edges to stay as it is.
      if (input.is_control || node.op.ends_with("NextIteration")) bypass.erase(input.node);
    }
  }
  for (Node& node : graph.nodes) {
    for (Ref& input : node.inputs) {
      for (std::size_t steps = 0; steps < bypass.size() && bypass.contains(input.node); ++steps)
        input = bypass.at(input.node);
    }
  }
  std::erase_if(graph.nodes, [&](const Node& node) { return bypass.contains(node.name); });
}

}  // namespace tensorkeep::tf
