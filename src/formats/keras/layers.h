#pragma once

#include <string>
#include <vector>

#include "formats/keras/keras.h"

namespace tensorkeep::keras {

/// One output of one call of a layer.
struct Link {
  std::size_t layer;
  std::size_t call;
  std::int64_t output;
};

struct Layer {
  std::string name;
  std::string class_name;
  Value entry;  ///< As the architecture has it.
  /// What each call of the layer takes. An input layer has one call, which takes nothing.
  std::vector<std::vector<Link>> calls;
  /// The group that holds its weights, and their paths in the order of the layer's own list.
  std::string group;
  std::vector<std::string> weights;

  const Value& config() const { return entry["config"]; }
  bool is_input() const { return class_name == "InputLayer"; }
  bool is_model() const;
  /// A Keras 3 operation, such as an addition, which is in the graph but is not a layer.
  bool is_operation() const { return entry["module"].str_or("").starts_with("keras.src.ops"); }
};

/// The layers of a Sequential or Functional model, from any Keras, with their weights.
class LayerGraph {
 public:
  /// Has no layers for a subclassed model. Throws MismatchError if the weights are another model's.
  explicit LayerGraph(const KerasOrigin& origin);
  /// Of a model that is a layer of another.
  LayerGraph(const KerasOrigin& origin, const Layer& nested);

  std::vector<Layer> layers;
  std::vector<Link> inputs;
  std::vector<Link> outputs;
  bool sequential = false;

  /// The layers that `ends` need, in the order that Keras gives a model of them, and so loads weights in.
  std::vector<std::size_t> needed_for(const std::vector<Link>& ends) const;
  /// What an architecture calls a link's call: a nested model's own construction may count as the first.
  std::int64_t stored_call(const Link& link) const {
    return static_cast<std::int64_t>(link.call + first_call_[link.layer]);
  }

 private:
  void read_layers(const Value& model);
  void read_links(const Value& config);
  void find_weights_by_position(const KerasOrigin& origin, const std::string& parent);

  std::vector<std::size_t> first_call_;
};

/// The groups that Keras 3 files these layers under: "dense", "dense_1". Empty for an operation.
std::vector<std::string> positional_names(const std::vector<const Layer*>& layers);

}  // namespace tensorkeep::keras
