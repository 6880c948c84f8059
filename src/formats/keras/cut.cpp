#include <map>

#include "formats/keras/layers.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::keras {
namespace {

using Kind = Value::Kind;

Link output_of(const LayerGraph& graph, const std::string& name) {
  const auto layer = std::ranges::find(graph.layers, name, &Layer::name);
  if (layer == graph.layers.end()) fail("there is no layer {}\n  hint: `tensorkeep info` lists them", quote(name));
  if (layer->calls.size() > 1)
    fail("the layer {} is used {} times, so it is not clear which output is meant", quote(name), layer->calls.size());
  return {static_cast<std::size_t>(layer - graph.layers.begin()), 0, 0};
}

/// What the CTC loss is given that is neither the labels nor a length: those come straight from inputs.
Link ctc_scores(const LayerGraph& graph) {
  for (const Link& output : graph.outputs) {
    const Layer& head = graph.layers[output.layer];
    if (!contains(lower(head.name + head.class_name), "ctc") && head.class_name != "Lambda") continue;
    const std::vector<Link>& taken = head.calls[output.call];
    const auto is_input = [&](const Link& link) { return graph.layers[link.layer].is_input(); };
    const auto scores = std::ranges::find_if_not(taken, is_input);
    if (scores != taken.end() && std::ranges::any_of(taken, is_input)) return *scores;
  }
  fail(
      "the model does not end in a CTC loss layer that takes label inputs\n  hint: name the last layer to keep with "
      "--cut-at");
}

Value cut_config(const Value& model, const LayerGraph& graph, const std::vector<std::size_t>& kept, const Link& end) {
  const Value entries = Value::list();
  for (const std::size_t i : kept) entries.push_back(graph.layers[i].entry);
  Value result = model.shallow_copy();
  result.erase("compile_config");
  const Value config = model["config"].is(Kind::kList) ? entries : model["config"].shallow_copy();
  result.set("config", config);
  if (config.is(Kind::kList)) return result;
  config.set("layers", entries);
  if (graph.sequential) return result;
  result.erase("build_config");
  // Newer versions write a lone input or output without a list around it.
  const bool bare = config["output_layers"].is(Kind::kList) && config["output_layers"].item(0).is(Kind::kString);
  const auto spelled = [&](const std::vector<Link>& links) {
    const Value list = Value::list();
    for (const Link& link : links)
      list.push_back(Value::list({graph.layers[link.layer].name, graph.stored_call(link), link.output}));
    return bare && links.size() == 1 ? list.item(0) : list;
  };
  std::vector<Link> inputs = graph.inputs;
  std::erase_if(inputs, [&](const Link& input) { return std::ranges::count(kept, input.layer) == 0; });
  config.set("input_layers", spelled(inputs));
  config.set("output_layers", spelled({end}));
  return result;
}

void check_self_contained(const LayerGraph& graph, const std::vector<std::size_t>& kept) {
  for (const std::size_t i : kept) {
    for (const auto& call : graph.layers[i].calls) {
      for (const Link& link : call) {
        if (std::ranges::count(kept, link.layer) > 0) continue;
        fail("the layer {} is also used after the cut, on {}, so it cannot be separated", quote(graph.layers[i].name),
             quote(graph.layers[link.layer].name));
      }
    }
  }
}

/// Where each layer's group goes; to "" if it is removed. Keras 3 numbers groups by position, so they may move.
std::map<std::string, std::string> moves_for(const KerasOrigin& origin, const LayerGraph& graph,
                                             const std::vector<std::size_t>& kept) {
  std::map<std::string, std::string> moves;
  for (const Layer& layer : graph.layers) moves[layer.group] = "";
  std::vector<const Layer*> layers;
  layers.reserve(kept.size());
  for (const std::size_t i : kept) layers.push_back(&graph.layers[i]);
  const std::vector<std::string> names = positional_names(layers);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const std::string& group = layers[i]->group;
    moves[group] = origin.filing == Filing::kByName ? group : group.substr(0, group.find_last_of("/\\") + 1) + names[i];
  }
  moves.erase("");
  return moves;
}

/// Nothing if the node is removed.
std::optional<std::string> moved(const std::string& path, const std::map<std::string, std::string>& moves) {
  for (std::size_t end = path.size(); end != std::string::npos && end > 0; end = path.find_last_of("/\\", end - 1)) {
    const auto move = moves.find(path.substr(0, end));
    if (move != moves.end())
      return move->second.empty() ? std::nullopt : std::optional(move->second + path.substr(end));
  }
  return path;
}

void list_layers(Hdf5Node& root, const LayerGraph& graph, const std::vector<std::size_t>& kept) {
  std::vector<std::string> names;
  for (const std::size_t i : kept) {
    if (!graph.layers[i].group.empty()) names.push_back(graph.layers[i].name);
  }
  std::erase_if(root.attributes, [](const Hdf5Array& attribute) { return attribute.name.starts_with("layer_names"); });
  // An attribute holds 64 KiB at most, and each name takes 16 bytes of it.
  constexpr std::size_t kMostNames = 4000;
  for_each_block(names.size(), kMostNames, [&](std::uint64_t at, std::size_t count) {
    const auto first = names.begin() + static_cast<std::ptrdiff_t>(at);
    root.set(Hdf5Array::of_strings(names.size() > kMostNames ? text("layer_names{}", at / kMostNames) : "layer_names",
                                   {first, first + static_cast<std::ptrdiff_t>(count)}));
  });
}

}  // namespace

Checkpoint cut(const Checkpoint& model, const std::optional<std::string>& last_layer, const Observer& observer) {
  const KerasOrigin& before = require_model(model, "cutting");
  return with_context(model.path, [&] {
    const LayerGraph graph(before);
    if (graph.layers.empty()) fail("a subclassed model has no graph of layers to cut");
    const Link end = last_layer ? output_of(graph, *last_layer) : ctc_scores(graph);
    const std::vector<std::size_t> kept = graph.needed_for({end});
    check_self_contained(graph, kept);
    const auto moves = moves_for(before, graph, kept);

    auto origin = std::make_shared<KerasOrigin>(before);
    origin->config = cut_config(before.config, graph, kept, end);
    origin->config_belongs = true;
    origin->nodes.clear();
    for (Hdf5Node node : before.nodes) {
      const auto path = moved(node.path, moves);
      if (!path) continue;
      node.path = *path;
      node.erase("training_config");
      if (before.filing == Filing::kByName && node.path == before.weights_root) list_layers(node, graph, kept);
      origin->nodes.push_back(std::move(node));
    }
    for (const auto& [name, content] : before.other_members) {
      if (name.starts_with("assets/") && !name.ends_with('/') &&
          moved(name.substr(7), moves).value_or(name.substr(7)) != name.substr(7)) {
        fail("cutting would move the layer that owns {}", quote(name));
      }
    }
    Checkpoint result = model;
    result.origin = std::move(origin);
    result.tensors.clear();
    for (Tensor tensor : model.tensors) {
      const auto path = moved(tensor.name, moves);
      if (!path || tensor.role != Role::kModel) continue;
      tensor.name = tensor.stored_name = *path;
      result.tensors.push_back(std::move(tensor));
    }
    std::vector<std::string> removed;
    for (std::size_t i = 0; i < graph.layers.size(); ++i) {
      if (std::ranges::count(kept, i) == 0) removed.push_back(graph.layers[i].name);
    }
    observer.note(text("the model now ends at {}; removed {}, and any training state",
                       quote(graph.layers[end.layer].name), removed.empty() ? "no layer" : some_of(removed, 6)));
    return result;
  });
}

}  // namespace tensorkeep::keras
