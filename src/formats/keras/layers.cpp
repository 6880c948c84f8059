#include "formats/keras/layers.h"

#include <cctype>
#include <map>
#include <utility>

#include "core/tree.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::keras {
namespace {

using Kind = Value::Kind;

struct Reference {
  std::string layer;
  std::int64_t call;
  std::int64_t output;
};

/// Every Keras spells a link as [layer, call, output], at some depth. Maps are taken in key order, as Keras does.
void collect_references(const Value& value, std::vector<Reference>& found) {
  if (!value.has_node()) return;
  const auto& items = value.items();
  if (items.size() >= 3 && items[0].is(Kind::kString) && items[1].is(Kind::kInt) && items[2].is(Kind::kInt) &&
      items[0].str() != "_CONSTANT_VALUE") {
    found.push_back({items[0].str(), items[1].integer(), items[2].integer()});
  }
  for (const Value& item : items) collect_references(item, found);
  std::map<std::string, Value> sorted;
  for (const auto& [key, child] : value.entries()) sorted.emplace(key.str(), child);
  for (const auto& entry : sorted) collect_references(entry.second, found);
}

std::string snake_case(std::string_view name) {
  const auto is_lower = [&](std::size_t at) {
    return at < name.size() && std::islower(static_cast<unsigned char>(name[at]));
  };
  std::string result;
  for (std::size_t i = 0; i < name.size(); ++i) {
    if (i > 0 && std::isupper(static_cast<unsigned char>(name[i])) && (is_lower(i - 1) || is_lower(i + 1)))
      result += '_';
    result += name[i];
  }
  return lower(result);
}

/// Sorts a layer's datasets as its weights go: forwards before backwards, and "vars/2" before "vars/10".
auto weight_order(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return std::tuple(contains(path, "backward_layer"), path.substr(0, slash), parse_int(path.substr(slash + 1)));
}

}  // namespace

bool Layer::is_model() const {
  return class_name == "Sequential" || class_name == "Functional" || class_name == "Model";
}

std::vector<std::string> positional_names(const std::vector<const Layer*>& layers) {
  std::map<std::string, int> uses;
  std::vector<std::string> names;
  for (const Layer* layer : layers) {
    // A registered class is spelled "package>Name".
    const std::string stem = snake_case(std::string_view(layer->class_name).substr(layer->class_name.rfind('>') + 1));
    const int earlier = layer->is_operation() ? 0 : uses[stem]++;
    names.push_back(layer->is_operation() ? "" : stem + (earlier ? text("_{}", earlier) : ""));
  }
  return names;
}

LayerGraph::LayerGraph(const KerasOrigin& origin) {
  read_layers(origin.config);
  if (origin.filing == Filing::kByPosition) {
    find_weights_by_position(origin, "");
    return;
  }
  for (const std::string& name : origin.names_in(origin.weights_root, "layer_names")) {
    const std::string group = origin.weights_root.empty() ? name : origin.weights_root + "/" + name;
    const auto weights = origin.names_in(group, "weight_names");
    const auto layer = std::ranges::find(layers, name, &Layer::name);
    if (layer == layers.end() && (weights.empty() || layers.empty())) continue;
    if (layer == layers.end())
      fail<MismatchError>("there are weights for the layer {}, which the architecture does not have", quote(name));
    layer->group = group;
    for (const std::string& weight : weights) layer->weights.push_back(text("{}/{}", group, weight));
  }
}

LayerGraph::LayerGraph(const KerasOrigin& origin, const Layer& nested) {
  read_layers(nested.entry);
  if (origin.filing == Filing::kByPosition) {
    find_weights_by_position(origin, nested.group + "/");
    return;
  }
  for (Layer& layer : layers) {
    layer.group = nested.group;
    // All of a nested model's weights lie in one group, each under the name of the innermost layer that owns it.
    std::vector<std::string> owners{layer.name};
    visit(layer.is_model() ? layer.entry : Value(), [&](const Value& value, const std::string&) {
      if (value["class_name"].is(Kind::kString)) owners.push_back(value["config"]["name"].str_or(layer.name));
      return true;
    });
    for (const std::string& path : nested.weights) {
      const auto owns = [&](const std::string& owner) {
        return contains(path.substr(nested.group.size()), "/" + owner + "/");
      };
      if (std::ranges::any_of(owners, owns)) layer.weights.push_back(path);
    }
  }
}

void LayerGraph::read_layers(const Value& model) {
  const Value& config = model["config"];
  const Value& listed = config.is(Kind::kList) ? config : config["layers"];
  if (!listed.is(Kind::kList)) return;
  sequential = config["output_layers"].is_null();
  for (const Value& entry : listed.items()) {
    const std::string name = entry["name"].str_or(entry["config"]["name"].str_or(""));
    layers.push_back({.name = name, .class_name = entry.at("class_name").str(), .entry = entry});
  }
  first_call_.resize(layers.size());
  if (!sequential) {
    read_links(config);
  } else if (!layers.empty()) {
    for (std::size_t i = 0; i < layers.size(); ++i)
      layers[i].calls = {i ? std::vector<Link>{{i - 1, 0, 0}} : std::vector<Link>()};
    outputs = {{layers.size() - 1, 0, 0}};
  }
}

void LayerGraph::read_links(const Value& config) {
  std::map<std::string, std::size_t> index;
  for (Layer& layer : layers) {
    index.emplace(layer.name, &layer - layers.data());
    layer.calls.resize(std::max<std::size_t>(layer.entry["inbound_nodes"].items().size(), 1));
  }
  const auto links_in = [&](const Value& value) {
    std::vector<Reference> references;
    collect_references(value, references);
    std::vector<Link> links;
    for (const Reference& reference : references) {
      const auto found = index.find(reference.layer);
      if (found == index.end())
        damaged("the architecture refers to a layer {} that it does not have", quote(reference.layer));
      const auto call = static_cast<std::size_t>(reference.call);
      if (call > layers[found->second].calls.size())
        damaged("the architecture refers to call {} of {}", reference.call, quote(reference.layer));
      if (call == layers[found->second].calls.size()) first_call_[found->second] = 1;
      links.push_back({found->second, call, reference.output});
    }
    return links;
  };
  for (Layer& layer : layers) {
    const auto& stored = layer.entry["inbound_nodes"].items();
    for (std::size_t call = 0; call < stored.size(); ++call) layer.calls[call] = links_in(stored[call]);
  }
  inputs = links_in(config["input_layers"]);
  outputs = links_in(config["output_layers"]);
  const auto count_from_zero = [&](std::vector<Link>& links) {
    for (Link& link : links) link.call -= std::min(link.call, first_call_[link.layer]);
  };
  for (Layer& layer : layers) std::ranges::for_each(layer.calls, count_from_zero);
  count_from_zero(outputs);
}

void LayerGraph::find_weights_by_position(const KerasOrigin& origin, const std::string& parent) {
  std::vector<const Layer*> all;
  all.reserve(layers.size());
  for (const Layer& layer : layers) all.push_back(&layer);
  const std::vector<std::string> names = positional_names(all);
  std::map<std::string, Layer*> by_name;
  for (std::size_t i = 0; i < layers.size(); ++i) by_name.emplace(names[i], &layers[i]);
  for (const Hdf5Node& node : origin.nodes) {
    // Some Keras 2 versions have another name for the list, and on Windows a backslash.
    const std::string path =
        node.path.starts_with(parent) ? replace_all(node.path.substr(parent.size()), "\\", "/") : "";
    const auto parts = split(path, '/');
    if (parts.size() < 2 || (parts[0] != "layers" && parts[0] != "_layer_checkpoint_dependencies") || layers.empty())
      continue;
    const auto owner = by_name.find(std::string(parts[1]));
    if (owner == by_name.end() && !node.dataset) continue;
    if (owner == by_name.end())
      fail<MismatchError>("there are weights for the layer {}, which the architecture does not have", quote(parts[1]));
    owner->second->group = node.path.substr(0, parent.size() + parts[0].size() + 1 + parts[1].size());
    if (node.dataset && !contains(path, "/seed_generator") && !contains(path, "/optimizer/"))
      owner->second->weights.push_back(node.path);
  }
  for (Layer& layer : layers) std::ranges::sort(layer.weights, {}, weight_order);
}

std::vector<std::size_t> LayerGraph::needed_for(const std::vector<Link>& ends) const {
  using Call = std::pair<std::size_t, std::size_t>;
  std::vector<std::size_t> order;
  std::vector<Call> finished;
  std::map<Call, int> call_depth;
  std::vector<int> layer_depth(layers.size(), -1);
  // Depth first, with a stack of its own: a model may be thousands of layers deep.
  std::vector<std::pair<Call, std::size_t>> stack;
  const auto enter = [&](const Link& link) {
    if (!call_depth.emplace(Call(link.layer, link.call), 0).second) return;
    if (std::exchange(layer_depth[link.layer], 0) < 0) order.push_back(link.layer);
    stack.emplace_back(Call(link.layer, link.call), 0);
  };
  for (const Link& end : ends) {
    for (enter(end); !stack.empty();) {
      const auto [call, next] = stack.back();
      const std::vector<Link>& taken = layers[call.first].calls[call.second];
      if (next < taken.size()) {
        ++stack.back().second;
        enter(taken[next]);
      } else {
        finished.push_back(call);
        stack.pop_back();
      }
    }
  }
  for (auto call = finished.rbegin(); call != finished.rend(); ++call) {
    const int depth = layer_depth[call->first] = std::max(call_depth[*call], layer_depth[call->first]);
    for (const Link& link : layers[call->first].calls[call->second]) {
      int& earlier = call_depth[{link.layer, link.call}];
      earlier = std::max(earlier, depth + 1);
    }
  }
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t layer) { return layer_depth[layer]; });
  return order;
}

}  // namespace tensorkeep::keras
