#include "formats/tf/moving_averages.h"

#include "core/pattern.h"
#include "formats/tf/checkpoint.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

/// A Keras optimizer has a list of the model's variables, and one of their averages in the same order.
void add_keras_copies(const std::vector<ObjectGraph::Node>& nodes, std::map<std::string, std::string>& copies) {
  const auto child = [&](const ObjectGraph::Node& node, std::string_view name) {
    const auto edge = std::ranges::find(node.children, name, &ObjectGraph::Edge::name);
    return edge == node.children.end() ? nullptr : &nodes[edge->node];
  };
  for (const ObjectGraph::Node& optimizer : nodes) {
    const auto* averages = child(optimizer, "_model_variables_moving_average");
    const auto* weights = averages ? child(optimizer, "_trainable_variables") : nullptr;
    for (std::size_t i = 0; weights && i < weights->children.size(); ++i) {
      const auto& weight = nodes[weights->children[i].node];
      const auto* average = child(*averages, weights->children[i].name);
      if (average && !average->keys.empty() && !weight.keys.empty()) copies[weight.keys[0]] = average->keys[0];
    }
  }
}

}  // namespace

std::map<std::string, std::string> moving_average_copies(const Checkpoint& checkpoint) {
  static const Pattern kCopy(
      R"((.+)/(?:ExponentialMovingAverage|EMA|\.OPTIMIZER_SLOT/.+/average(/\.ATTRIBUTES/VARIABLE_VALUE))$)");
  const auto tensors = checkpoint.by_name();
  std::map<std::string, std::string> copies;
  for (const Tensor& tensor : checkpoint.tensors) {
    const auto parts = kCopy.match(tensor.name);
    if (!parts) continue;
    // Averages made within a variable scope repeat it in front: "net/net/w/ExponentialMovingAverage".
    std::string weight = text("{}{}", (*parts)[1], (*parts)[2]);
    while (!tensors.contains(weight) && contains(weight, "/")) weight.erase(0, weight.find('/') + 1);
    copies[weight] = tensor.name;
  }
  if (const auto* origin = checkpoint.origin_as<CheckpointOrigin>(); origin && origin->objects)
    add_keras_copies(origin->objects->nodes(), copies);
  std::erase_if(copies, [&](const auto& pair) {
    return !tensors.contains(pair.first) || !tensors.contains(pair.second) ||
           tensors.at(pair.first)->shape != tensors.at(pair.second)->shape;
  });
  return copies;
}

Checkpoint with_moving_averages(Checkpoint checkpoint) {
  const auto copies = moving_average_copies(checkpoint);
  if (copies.empty())
    fail(
        "{}: it holds no moving-average copies of TensorFlow variables\n  hint: --part takes an average that is stored "
        "as a model of its own; `tensorkeep info` lists those",
        checkpoint.path);
  const auto tensors = checkpoint.by_name();
  for (Tensor& tensor : checkpoint.tensors) {
    if (!copies.contains(tensor.name)) continue;
    const Tensor& copy = *tensors.at(copies.at(tensor.name));
    std::tie(tensor.dtype, tensor.source) = std::tie(copy.dtype, copy.source);
  }
  return checkpoint;
}

}  // namespace tensorkeep::tf
