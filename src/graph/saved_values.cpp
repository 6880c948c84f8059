#include "graph/saved_values.h"

#include <utility>

#include "core/limits.h"
#include "core/views.h"
#include "formats/tf/checkpoint.h"
#include "formats/tf/graph_fields.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

using Traced = std::map<std::string, std::vector<SavedValue>>;

class Tracer {
 public:
  /// `handles` gives the top-level node that each of a function's arguments is.
  Tracer(const Graph& graph, const Body& body, std::map<std::string, std::string> handles, int depth)
      : graph_(graph), index_(body.by_name()), handles_(std::move(handles)), depth_(depth) {
    if (depth > limits::kNesting / 8) fail("functions nest deeper than the limit of {}", limits::kNesting / 8);
  }

  void add(const Node& node, Traced& traced) {
    if (node.is({"Assign", "AssignVariableOp", "LookupTableImport", "LookupTableImportV2"})) {
      std::vector<SavedValue> values;
      for (std::size_t i = 1; i < node.data_inputs(); ++i) {
        if (auto value = restored(node.input(i))) values.push_back(*std::move(value));
      }
      if (!values.empty() && values.size() + 1 == node.data_inputs()) traced[handle(node.input(0))] = std::move(values);
    } else if (node.is({"StatefulPartitionedCall", "PartitionedCall"}) && !node.callees().empty()) {
      const Function& callee = graph_.function(node.callees()[0]);
      std::map<std::string, std::string> handles;
      for (std::size_t i = 0; i < callee.arguments.size(); ++i)
        handles[callee.arguments[i].string(arg_def::kName)] = handle(node.input(i));
      Tracer inner(graph_, callee, std::move(handles), depth_ + 1);
      for (const Node& one : callee.nodes) inner.add(one, traced);
    }
  }

 private:
  const Node* producer(const Ref& ref) const { return index_.contains(ref.node) ? index_.at(ref.node) : nullptr; }

  Ref before_identities(Ref ref) const {
    for (std::size_t steps = 0; steps < index_.size() && producer(ref) && producer(ref)->is({"Identity", "Reshape"});
         ++steps)
      ref = producer(ref)->input(0);
    return ref;
  }

  std::string handle(const Ref& ref) const {
    const std::string name = before_identities(ref).node;
    return handles_.contains(name) ? handles_.at(name) : name;
  }

  std::string string_at(const Ref& ref, int index) {
    const Node* constant = producer(before_identities(ref));
    if (!constant || !constant->is({"Const"}) || constant->type("dtype") != kString) return "";
    const auto [known, is_new] = strings_.try_emplace(constant);
    if (is_new) known->second = constant->constant().strings();
    return index < std::ssize(known->second) ? known->second[index] : "";
  }

  std::optional<SavedValue> restored(const Ref& value) {
    const Ref ref = before_identities(value);
    const Node* restore = producer(ref);
    if (!restore || !restore->is({"Restore", "RestoreSlice", "RestoreV2"})) return std::nullopt;
    return SavedValue{string_at(restore->input(1), ref.index),
                      restore->is({"Restore"}) ? "" : string_at(restore->input(2), ref.index)};
  }

  const Graph& graph_;
  std::unordered_map<std::string_view, const Node*> index_;
  std::map<std::string, std::string> handles_;
  int depth_;
  std::map<const Node*, std::vector<std::string>> strings_;
};

/// The object graph that a checkpoint has, or else the one that its names spell.
ObjectGraph objects_of(const Checkpoint& checkpoint) {
  const auto* origin = checkpoint.origin_as<CheckpointOrigin>();
  if (origin && origin->objects) return *origin->objects;
  std::vector<std::string> names;
  names.reserve(checkpoint.tensors.size());
  for (const Tensor& tensor : checkpoint.tensors) names.push_back(tensor.name);
  return ObjectGraph::from_names(names);
}

}  // namespace

Traced trace_restore(const Graph& graph, const std::string& restore_op) {
  const std::set<std::string> restoring = graph.needed_for({Ref::parse(restore_op).node});
  Tracer tracer(graph, graph, {}, 0);
  Traced traced;
  for (const Node& node : graph.nodes) {
    // A graph on its own does not say which op restores it.
    if (restoring.empty() || restoring.contains(node.name)) tracer.add(node, traced);
  }
  return traced;
}

void trace_copied_variables(const Graph& graph, Traced& traced) {
  const auto index = graph.by_name();
  for (const Node& node : graph.nodes) {
    if (!node.is({"AssignVariableOp"}) || !traced.contains(node.input(0).node)) continue;
    const auto read = index.find(node.input(1).node);
    if (read != index.end() && read->second->is({"ReadVariableOp"}))
      traced.emplace(read->second->input(0).node, traced[node.input(0).node]);
  }
}

Tensor slice_of(const Tensor& whole, const SavedValue& saved) {
  if (saved.slice.empty()) return whole;
  const auto words = split(saved.slice, ' ');
  const auto extents = split(words.back(), ':');
  Shape expected;
  for (std::size_t i = 0; i + 1 < words.size(); ++i) expected.push_back(parse_int(words[i]).value_or(-1));
  if (expected != whole.shape || extents.size() != expected.size() || is_text(whole.dtype)) {
    fail<MismatchError>("the graph takes a part of {} as {}, but it is {} {}", quote(saved.key), to_string(expected),
                        name_of(whole.dtype), to_string(whole.shape));
  }
  Tensor part = whole;
  const Shape strides = contiguous_strides(whole.shape);
  std::int64_t offset = 0;
  for (std::size_t i = 0; i < extents.size(); ++i) {
    if (extents[i] == "-") continue;
    const auto numbers = split(extents[i], ',');
    const std::int64_t start = parse_int(numbers.front()).value_or(-1);
    part.shape[i] = parse_int(numbers.back()).value_or(-1);
    if (!fits(start, part.shape[i], whole.shape[i]))
      damaged("the graph has the malformed slice {}", quote(saved.slice));
    offset += start * strides[i];
  }
  part.source = strided(whole.source, size_of(whole.dtype), part.shape, strides, offset);
  return part;
}

Weights::Weights(Checkpoint chosen, const Checkpoint* own) : chosen_(std::move(chosen)) {
  for (std::size_t i = 0; i < chosen_.tensors.size(); ++i) by_key_.emplace(chosen_.tensors[i].name, i);
  const auto* origin = own ? own->origin_as<CheckpointOrigin>() : nullptr;
  if (!origin || !origin->objects || own->path == chosen_.path) return;
  // Equal keys prove nothing here: a key is only the first path that a search of the objects happened to find.
  const std::map<std::string, std::size_t> by_name = std::exchange(by_key_, {});
  const auto& nodes = origin->objects->nodes();
  const ObjectGraph theirs = objects_of(chosen_);
  const std::vector<std::string> located = theirs.locate(nodes);
  for (std::size_t id = 0; id < nodes.size(); ++id) {
    if (located[id].empty()) continue;
    const std::string& key = nodes[id].keys[0];
    if (by_name.contains(located[id])) by_key_.emplace(key, by_name.at(located[id]));
    // A mutable table has two tensors, whose names differ in their ends.
    for (const std::string& other : nodes[id].keys) {
      const std::string name =
          located[id].substr(0, located[id].rfind('/')) + other.substr(std::min(other.rfind('/'), other.size()));
      for (const char* part : {"", "-keys", "-values"}) {
        if (by_name.contains(name + part)) by_key_.emplace(other + part, by_name.at(name + part));
      }
    }
  }
}

const Tensor* Weights::find(const std::string& key) const {
  return by_key_.contains(key) ? &chosen_.tensors[by_key_.at(key)] : nullptr;
}

}  // namespace tensorkeep::tf
