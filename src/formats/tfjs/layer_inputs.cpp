#include "core/pattern.h"
#include "formats/keras/layers.h"
#include "formats/tfjs/tfjs.h"
#include "tensorkeep/core/text.h"

// Architectures seldom record shapes, so the number of dimensions is followed from the inputs through the layers.

namespace tensorkeep::tfjs {
namespace {

/// The numbers of dimensions of a layer's inputs or outputs, the batch included.
using Ranks = std::vector<std::int64_t>;

/// Keras may have wrapped the list as a tuple or a shape.
std::int64_t length_of(const Value& list) {
  if (!list.is(Value::Kind::kMap)) return std::ssize(list.items());
  return length_of(list["items"].is_null() ? list["config"] : list["items"]);
}

std::int64_t declared_rank(const Value& config) {
  return std::max({length_of(config["batch_shape"]), length_of(config["batch_input_shape"]),
                   length_of(config["build_input_shape"])});
}

void require_last_axis(const Value& setting, std::int64_t rank) {
  const Value& axis = setting.is_sequence() ? setting.item(0) : setting;
  if (axis.is(Value::Kind::kInt) && axis.integer() != -1 && axis.integer() != rank - 1)
    fail("TF.js computes it only along the last axis, not along axis {}", axis.integer());
}

/// Checks one layer, and returns the ranks of its outputs. Those of a recurrent layer's states are left out.
Ranks ranks_after(const Value& entry, const Ranks& taken) {
  static const Pattern kRecurrent("(SimpleRNN|GRU|LSTM)$");
  const std::string class_name = entry.at("class_name").str();
  const Value& config = entry["config"];
  const std::int64_t rank = std::ranges::max(taken);
  if (class_name == "BatchNormalization" || class_name == "Softmax") require_last_axis(config["axis"], rank);
  if (class_name == "Flatten" || class_name.starts_with("Global")) return {2};
  if (class_name == "Reshape") return {1 + length_of(config["target_shape"])};
  if (class_name == "Embedding" || class_name == "RepeatVector") return {rank + 1};
  if (class_name == "Dot") return {std::max<std::int64_t>(2, taken.front() + taken.back() - 3)};
  if (kRecurrent.match(class_name)) return {config["return_sequences"].truthy() ? 3 : 2};
  if (class_name == "TimeDistributed") return {ranks_after(config.at("layer"), {rank - 1})[0] + 1};
  if (class_name != "Bidirectional") return {rank};
  Ranks directions(config["merge_mode"].is_null() ? 2 : 1, ranks_after(config.at("layer"), taken)[0]);
  return directions;
}

/// Keras 3 gives operations, such as `x * y`, the names of layers that they are not quite the same as.
void check_operation(const keras::Layer& layer, const Ranks& taken) {
  static const Pattern kElementwise("(Add|Multiply|Maximum|Minimum)$");
  const auto& calls = layer.entry["inbound_nodes"].items();
  // An .h5 file does not say which are operations, but a merging layer takes its tensors as one list.
  if (kElementwise.match(layer.class_name) && !calls.empty() && calls[0]["args"].items().size() == 2) {
    if (taken.size() != 2) fail("it is given a constant, which a TF.js model cannot hold");
    if (taken[0] != taken[1]) fail("TF.js would broadcast its inputs along other axes");
  } else if (layer.is_operation() && layer.class_name != "Concatenate" &&
             (layer.class_name != "Softmax" || layer.config()["axis"].is_null())) {
    fail("TF.js has no such operation\n  hint: --cut-at keeps the layers before it");
  }
}

/// Checks a model's layers, and returns the ranks of its outputs.
Ranks check_model(const keras::KerasOrigin& origin, const keras::LayerGraph& graph, std::int64_t input_rank) {
  std::vector<Ranks> outputs(graph.layers.size());
  const auto ranks_of = [&](const std::vector<keras::Link>& links) {
    Ranks ranks;
    for (const keras::Link& link : links) {
      const Ranks& known = outputs[link.layer];
      if (!known.empty()) ranks.push_back(link.output >= 0 && link.output < std::ssize(known) ? known[link.output] : 2);
    }
    return ranks;
  };
  for (const std::size_t i : graph.needed_for(graph.outputs)) {
    const keras::Layer& layer = graph.layers[i];
    if (computes_mask(layer)) continue;
    const std::int64_t declared = declared_rank(layer.config());
    Ranks taken;
    // A shared layer comes before the inputs of its later calls.
    for (std::size_t call = 0; call < layer.calls.size() && taken.empty(); ++call) taken = ranks_of(layer.calls[call]);
    if (taken.empty()) taken.push_back(declared > 0 ? declared : input_rank);
    with_context(text("layer {} ({})", quote(layer.name), printable(layer.class_name)), [&] {
      check_operation(layer, taken);
      outputs[i] = layer.is_model() ? check_model(origin, keras::LayerGraph(origin, layer), taken[0])
                                    : ranks_after(layer.entry, taken);
    });
  }
  return ranks_of(graph.outputs);
}

}  // namespace

bool computes_mask(const keras::Layer& layer) { return layer.class_name == "NotEqual" || layer.class_name == "Any"; }

void check_layer_inputs(const keras::KerasOrigin& model) {
  check_model(model, keras::LayerGraph(model), declared_rank(model.config["config"]));
}

}  // namespace tensorkeep::tfjs
