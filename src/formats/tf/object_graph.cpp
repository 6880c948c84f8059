#include "tensorkeep/formats/tf/object_graph.h"

#include <array>
#include <map>

#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

constexpr int kNodes = 1;
constexpr int kChildren = 1, kAttributes = 2, kSlots = 3;
constexpr int kChildNode = 1, kChildName = 2;
constexpr int kAttributeKey = 3;
constexpr int kSlotOriginal = 1, kSlotNode = 3;

bool has_child(const ObjectGraph::Node& node, std::initializer_list<std::string_view> names) {
  return std::ranges::any_of(node.children,
                             [&](const ObjectGraph::Edge& edge) { return std::ranges::count(names, edge.name) > 0; });
}

/// The role of everything that is reached only through this edge.
Role role_beyond(const ObjectGraph::Edge& edge, const ObjectGraph::Node& node) {
  static const Pattern kOptimizer(R"((\w*_)?optimizers?(_\d+)?$)");
  static const Pattern kCounter(R"((save_counter|global_step|step|epoch)$)");
  static const Pattern kBookkeeping(R"(((\w*_)?metrics?(_\d+)?|keras_api|\w*loss_tracker|iterator|replay_buffer)$)");
  // With a schedule, a Keras 3 optimizer has no variable for its learning rate.
  const bool counts_steps = (has_child(node, {"_iterations", "iterations", "iter"}) &&
                             has_child(node, {"_learning_rate", "learning_rate"})) ||
                            (has_child(node, {"_iterations"}) && has_child(node, {"_variables"}));
  if (!node.slots.empty() || counts_steps || kOptimizer.match(edge.name)) return Role::kOptimizer;
  const bool running_mean = has_child(node, {"total"}) && has_child(node, {"count"});
  const bool is_counter = kCounter.match(edge.name) && node.children.empty();
  const bool is_layer = has_child(node, {"kernel", "_kernel", "embeddings", "_embeddings", "weight", "w", "W",
                                         "layer_with_weights-0", "_functional", "_operations"});
  return running_mean || is_counter || (kBookkeeping.match(edge.name) && !is_layer) ? Role::kOther : Role::kModel;
}

/// Keras 3 made some attributes private: "_kernel" was "kernel".
std::string_view public_name(std::string_view name) {
  return name.substr(std::min(name.find_first_not_of('_'), name.size()));
}

std::vector<std::string> walk_together(const std::vector<ObjectGraph::Node>& ours, std::size_t start,
                                       const std::vector<ObjectGraph::Node>& theirs) {
  std::vector<std::string> keys(theirs.size());
  std::vector<bool> seen(theirs.size());
  std::vector<std::pair<std::size_t, std::size_t>> pairs{{start, 0}};
  for (std::size_t i = 0; i < pairs.size() && !theirs.empty(); ++i) {
    const auto [our_id, their_id] = pairs[i];
    const ObjectGraph::Node& node = ours[our_id];
    const auto value = std::ranges::find_if(node.keys, [](const std::string& key) { return !key.ends_with("_JSON"); });
    if (!theirs[their_id].keys.empty() && value != node.keys.end()) keys[their_id] = *value;
    std::unordered_map<std::string_view, std::size_t> children;
    for (const ObjectGraph::Edge& edge : node.children) children[edge.name] = edge.node;
    for (const ObjectGraph::Edge& edge : node.children) children.emplace(public_name(edge.name), edge.node);
    for (const ObjectGraph::Edge& edge : theirs[their_id].children) {
      auto match = children.find(edge.name);
      if (match == children.end()) match = children.find(public_name(edge.name));
      if (match == children.end() || seen.at(edge.node)) continue;
      seen[edge.node] = true;
      pairs.emplace_back(match->second, edge.node);
    }
  }
  return keys;
}

}  // namespace

ObjectGraph::ObjectGraph(std::string serialised) : message_(std::move(serialised)) {
  const std::vector<SourcePtr> stored = message_.all_bytes(kNodes);
  const auto checked = [&](std::int64_t id) {
    if (id < 0 || id >= std::ssize(stored))
      damaged("the object graph refers to node {}, but has {}", id, stored.size());
    return static_cast<std::size_t>(id);
  };
  checked(0);
  for (const SourcePtr& bytes : stored) {
    const Message message(bytes);
    Node& node = nodes_.emplace_back();
    for (const Message& child : message.messages(kChildren))
      node.children.push_back({child.string(kChildName), checked(child.integer(kChildNode))});
    for (const Message& attribute : message.messages(kAttributes)) node.keys.push_back(attribute.string(kAttributeKey));
    for (const Message& slot : message.messages(kSlots)) {
      checked(slot.integer(kSlotOriginal));
      node.slots.push_back(checked(slot.integer(kSlotNode)));
    }
  }
}

ObjectGraph ObjectGraph::from_names(const std::vector<std::string>& names) {
  ObjectGraph graph;
  graph.nodes_.emplace_back();
  std::map<std::pair<std::size_t, std::string>, std::size_t> children;
  for (const std::string& name : names) {
    const std::string path = name.substr(0, name.rfind("/.ATTRIBUTES/"));
    std::size_t at = 0;
    for (const std::string_view part : split(path, '/')) {
      const auto [child, is_new] = children.try_emplace({at, std::string(part)}, graph.nodes_.size());
      if (is_new) {
        graph.nodes_[at].children.push_back({std::string(part), child->second});
        graph.nodes_.emplace_back();
      }
      at = child->second;
    }
    graph.nodes_[at].keys.push_back(name);
  }
  return graph;
}

std::unordered_map<std::string, Role> ObjectGraph::roles() const {
  std::unordered_map<std::string, Role> result;
  std::vector<bool> seen(nodes_.size());
  // The model claims what it can reach first, then the optimizers, then the rest.
  std::array<std::vector<std::size_t>, 3> pending{{{0}, {}, {}}};
  for (const Role role : {Role::kModel, Role::kOptimizer, Role::kOther}) {
    for (auto& stack = pending[static_cast<std::size_t>(role)]; !stack.empty();) {
      const std::size_t id = stack.back();
      stack.pop_back();
      if (seen[id]) continue;
      seen[id] = true;
      for (const std::string& key : nodes_[id].keys) result.emplace(key, role);
      for (const Edge& edge : nodes_[id].children) {
        const Role beyond = role == Role::kModel ? role_beyond(edge, nodes_[edge.node]) : role;
        pending[static_cast<std::size_t>(beyond)].push_back(edge.node);
      }
    }
  }
  for (const Node& node : nodes_) {
    for (const std::size_t slot : node.slots) {
      for (const std::string& key : nodes_[slot].keys) result[key] = Role::kOptimizer;
    }
  }
  return result;
}

std::vector<std::string> ObjectGraph::locate(const std::vector<Node>& theirs, std::string_view likely_place) const {
  constexpr int kDeepestStart = 3;
  struct Start {
    std::size_t node;
    std::string path;
    int depth;
  };
  std::vector<Start> starts{{0, "", 0}};
  std::vector<bool> seen(nodes_.size());
  std::vector<std::string> best(theirs.size());
  std::tuple<std::ptrdiff_t, bool, int> best_rank{0, true, 0};
  std::vector<std::string> best_paths;
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const Start start = starts[i];
    std::vector<std::string> keys = walk_together(nodes_, start.node, theirs);
    const std::tuple rank(std::ssize(keys) - std::ranges::count(keys, ""), start.path == likely_place, -start.depth);
    if (rank == best_rank && keys != best) best_paths.push_back(start.path);
    if (rank > best_rank)
      std::tie(best, best_rank, best_paths) = std::tuple(std::move(keys), rank, std::vector{start.path});
    for (const Edge& edge : nodes_[start.node].children) {
      if (start.depth == kDeepestStart || seen[edge.node] || role_beyond(edge, nodes_[edge.node]) != Role::kModel)
        continue;
      seen[edge.node] = true;
      starts.push_back({edge.node, start.path.empty() ? edge.name : start.path + "/" + edge.name, start.depth + 1});
    }
  }
  if (best_paths.size() > 1)
    fail<MismatchError>("the model fits several objects of the checkpoint equally well: {}", some_of(best_paths));
  return best;
}

std::vector<bool> ObjectGraph::leading_to(const std::function<bool(const std::string&)>& counts) const {
  std::vector<std::vector<std::size_t>> parents(nodes_.size());
  std::vector<std::size_t> pending;
  for (std::size_t id = 0; id < nodes_.size(); ++id) {
    for (const Edge& edge : nodes_[id].children) parents[edge.node].push_back(id);
    for (const std::size_t slot : nodes_[id].slots) parents[slot].push_back(id);
    if (std::ranges::any_of(nodes_[id].keys, counts)) pending.push_back(id);
  }
  std::vector<bool> leads(nodes_.size());
  while (!pending.empty()) {
    const std::size_t id = pending.back();
    pending.pop_back();
    if (!leads[id]) pending.insert(pending.end(), parents[id].begin(), parents[id].end());
    leads[id] = true;
  }
  return leads;
}

std::string ObjectGraph::rewritten(const std::unordered_map<std::string, std::string>& new_names) const {
  // An iterator's or a table's key is only the start of its tensors' names.
  const std::map<std::string, std::string> sorted(new_names.begin(), new_names.end());
  std::unordered_map<std::string, std::string> new_keys;
  for (const Node& node : nodes_) {
    for (const std::string& key : node.keys) {
      const auto tensor = sorted.lower_bound(key);
      if (tensor != sorted.end() && tensor->first.starts_with(key))
        new_keys[key] = without_suffix(tensor->second, tensor->first.substr(key.size()));
    }
  }
  const std::vector<bool> held = leading_to([](const std::string&) { return true; });
  const std::vector<bool> holds = leading_to([&](const std::string& key) { return new_keys.contains(key); });
  const auto stays = [&](std::int64_t id) { return holds[id] || !held[id]; };
  Message graph = message_;
  graph.edit_each(kNodes, [&](Message& node) {
    node.edit_each(kChildren, [&](const Message& child) { return stays(child.integer(kChildNode)); });
    node.edit_each(kSlots, [&](const Message& slot) {
      return stays(slot.integer(kSlotOriginal)) && stays(slot.integer(kSlotNode));
    });
    node.edit_each(kAttributes, [&](Message& attribute) {
      const auto renamed = new_keys.find(attribute.string(kAttributeKey));
      if (renamed != new_keys.end()) attribute.remove(kAttributeKey).add_string(kAttributeKey, renamed->second);
      return renamed != new_keys.end();
    });
    return true;
  });
  return graph.to_string();
}

}  // namespace tensorkeep::tf
