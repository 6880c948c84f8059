#include "graph/graph.h"

#include "core/pattern.h"
#include "formats/tf/graph_fields.h"
#include "formats/tf/protos.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

Message entry(std::string key, SourcePtr value) {
  return Message().add_string(kKey, std::move(key)).add_bytes(kValue, std::move(value));
}

Node read_node(const Message& stored) {
  Node result{stored.string(node::kName), stored.string(node::kOp)};
  for (const std::string& input : stored.strings(node::kInputs)) result.inputs.push_back(Ref::parse(input));
  for (const Message& attribute : stored.messages(node::kAttributes))
    result.attributes[attribute.string(kKey)] = attribute.message(kValue);
  result.attributes.erase("_class");
  return result;
}

void write_nodes(const Body& body, int field, Message& out) {
  for (const Node& one : body.nodes) {
    Message stored;
    stored.add_string(node::kName, one.name).add_string(node::kOp, one.op);
    for (const Ref& input : one.inputs) stored.add_string(node::kInputs, input.to_string());
    for (const auto& [key, value] : one.attributes)
      stored.add_message(node::kAttributes, entry(key, value.serialised()));
    out.add_message(field, stored);
  }
}

Function read_function(const Message& stored) {
  Function result{.signature = stored.message(function::kSignature), .rest = stored};
  for (const SourcePtr& bytes : stored.all_bytes(function::kNodes)) result.nodes.push_back(read_node(Message(bytes)));
  for (const Message& returned : stored.messages(function::kReturns))
    result.returns[returned.string(kKey)] = Ref::parse(returned.string(kValue));
  result.arguments = result.signature.messages(op_def::kInputs);
  result.results = result.signature.messages(op_def::kOutputs);
  result.signature.remove(op_def::kName).remove(op_def::kInputs).remove(op_def::kOutputs);
  result.rest.remove(function::kSignature).remove(function::kNodes).remove(function::kReturns);
  // These name other functions that might stand in for this one, and that are not kept.
  static const Pattern kAlternative("api_implements|api_preferred_device|(for|back)ward_function_name");
  result.rest.edit_each(function::kAttributes,
                        [](const Message& attribute) { return !kAlternative.match(attribute.string(kKey)); });
  return result;
}

Message write_function(const std::string& name, const Function& one) {
  Message signature = Message(one.signature).add_string(op_def::kName, name);
  for (const Message& argument : one.arguments) signature.add_message(op_def::kInputs, argument);
  for (const Message& result : one.results) signature.add_message(op_def::kOutputs, result);
  Message stored = Message(one.rest).add_message(function::kSignature, signature);
  write_nodes(one, function::kNodes, stored);
  for (const auto& [key, ref] : one.returns)
    stored.add_message(function::kReturns, entry(key, memory_source(ref.to_string())));
  return stored;
}

template <class Nodes>
auto index_of(Nodes& nodes) {
  std::unordered_map<std::string_view, decltype(nodes.data())> index(nodes.size());
  for (auto& one : nodes) index.emplace(one.name, &one);
  return index;
}

}  // namespace

Ref Ref::parse(std::string_view spelled) {
  if (spelled.starts_with('^')) return {.node = std::string(spelled.substr(1)), .is_control = true};
  const auto parts = split(spelled, ':');
  const std::int64_t index = parts.size() > 1 ? parse_int(parts.back()).value_or(-1) : 0;
  if (parts.size() > 3 || index < 0 || index > INT32_MAX)
    fail("{} is not the name of a node or a tensor", quote(spelled));
  return {std::string(parts[0]), parts.size() == 3 ? std::string(parts[1]) : "", static_cast<int>(index)};
}

std::string Ref::to_string() const {
  if (is_control) return "^" + node;
  if (!output_name.empty()) return text("{}:{}:{}", node, output_name, index);
  return index == 0 ? node : tensor();
}

std::string Ref::tensor() const { return text("{}:{}", node, index); }

Message Node::attribute(const std::string& key) const {
  return attributes.contains(key) ? attributes.at(key) : Message();
}

std::int64_t Node::type(const std::string& key) const { return attribute(key).integer(attr::kType); }

std::int64_t Node::integer(const std::string& key, std::int64_t otherwise) const {
  return attributes.contains(key) ? attribute(key).integer(attr::kInt) : otherwise;
}

Node& Node::set_type(const std::string& key, std::int64_t code) {
  attributes[key] = Message().add_integer(attr::kType, code);
  return *this;
}

void Node::set_type_at(const std::string& key, std::size_t index, std::int64_t code) {
  std::vector<std::int64_t> codes = attribute(key).message(attr::kList).integers(attr::kType);
  if (index >= codes.size()) damaged("node {} has too few types in {}", quote(name), quote(key));
  codes[index] = code;
  Message list;
  for (const std::int64_t one : codes) list.add_integer(attr::kType, one);
  attributes[key] = Message().add_message(attr::kList, list);
}

const Ref& Node::input(std::size_t index) const {
  if (index >= data_inputs()) damaged("node {} ({}) has too few inputs", quote(name), printable(op));
  return inputs[index];
}

std::size_t Node::data_inputs() const { return std::ranges::find_if(inputs, &Ref::is_control) - inputs.begin(); }

bool Node::is(std::initializer_list<std::string_view> ops) const { return std::ranges::count(ops, op) > 0; }

std::vector<std::string> Node::callees() const {
  std::vector<std::string> names;
  for (const auto& [key, value] : attributes) {
    if (value.has(attr::kFunction)) names.push_back(value.message(attr::kFunction).string(1));
    for (const Message& listed : value.message(attr::kList).messages(attr::kListFunction))
      names.push_back(listed.string(1));
  }
  return names;
}

void Node::rename_callees(const std::function<std::string(const std::string&, const std::string&)>& rename) {
  for (auto& attribute : attributes) {
    const auto edit = [&](Message& callee) {
      const std::string renamed = rename(attribute.first, callee.string(1));
      callee.remove(1).add_string(1, renamed);
      return true;
    };
    attribute.second.edit_each(attr::kFunction, edit).edit_each(attr::kList, [&](Message& list) {
      return list.edit_each(attr::kListFunction, edit), true;
    });
  }
}

Node& Node::become(std::string new_op, std::size_t kept) {
  const auto count = static_cast<std::ptrdiff_t>(data_inputs());
  inputs.erase(inputs.begin() + std::min<std::ptrdiff_t>(kept, count), inputs.begin() + count);
  op = std::move(new_op);
  attributes.clear();
  return *this;
}

void Node::become_constant(const Tensor& value) {
  become("Const", 0).set_type("dtype", code_of(value.dtype).value_or(0));
  attributes["value"] = Message().add_message(attr::kTensor, tensor_message(value));
}

Tensor Node::constant() const {
  return with_context("constant " + quote(name),
                      [&] { return read_tensor(attribute("value").message(attr::kTensor)); });
}

std::int64_t Node::output_type(int index) const {
  static const Pattern kGivesBool(
      R"((Not)?Equal$|(Less|Greater)(Equal)?$|Logical|Is(Nan|Inf|Finite)$|Any$|All$|InTopK)");
  if (kGivesBool.match(op)) return kBool;
  for (const char* key : {"Tout", "output_types", "component_types", "T"}) {
    const auto codes = attribute(key).message(attr::kList).integers(attr::kType);
    if (index < std::ssize(codes)) return codes[index];
  }
  if (is({"TopKV2"}) && index == 1) return kInt32;
  for (const char* key : {"dtype", "DstT", "out_type", "output_type", "Tout", "Tparams"}) {
    if (type(key) != 0) return type(key);
  }
  if (is({"ArgMax", "ArgMin", "Where"})) return kInt64;
  return is({"Shape", "Size", "Rank"}) ? kInt32 : type("T");
}

std::optional<Shape> Node::output_shape(int index) const {
  const auto shapes = attribute("_output_shapes").message(attr::kList).messages(attr::kShape);
  if (!op.starts_with("Placeholder") && index >= std::ssize(shapes)) return std::nullopt;
  if (index >= std::ssize(shapes) && !attributes.contains("shape")) return std::nullopt;
  const Message shape = index < std::ssize(shapes) ? shapes[index] : attribute("shape").message(attr::kShape);
  return shape.integer(kUnknownRank) ? std::nullopt : std::optional(read_shape(shape));
}

Node constant_node(std::string name, const Tensor& value) {
  Node result{std::move(name)};
  result.become_constant(value);
  return result;
}

Tensor scalar_tensor(DType dtype, std::int64_t value) {
  return {.dtype = dtype, .source = memory_source(std::string(reinterpret_cast<const char*>(&value), size_of(dtype)))};
}

Message shape_attribute(const std::optional<Shape>& shape) {
  return Message().add_message(attr::kShape, shape ? shape_message(*shape) : Message().add_integer(kUnknownRank, 1));
}

std::unordered_map<std::string_view, Node*> Body::by_name() { return index_of(nodes); }

std::unordered_map<std::string_view, const Node*> Body::by_name() const { return index_of(nodes); }

std::set<std::string> Body::needed_for(const std::vector<std::string>& roots) const {
  const auto index = by_name();
  std::set<std::string> needed;
  for (std::vector<std::string> pending = roots; !pending.empty();) {
    const auto found = index.find(pending.back());
    pending.pop_back();
    if (found == index.end() || !needed.insert(found->second->name).second) continue;
    for (const Ref& input : found->second->inputs) pending.push_back(input.node);
  }
  return needed;
}

void Body::keep_only(const std::set<std::string>& names) {
  std::erase_if(nodes, [&](const Node& one) { return !names.contains(one.name); });
}

Graph::Graph(const Message& graph_def) : versions(graph_def.bytes(graph::kVersions)) {
  for (const SourcePtr& bytes : graph_def.all_bytes(graph::kNodes)) nodes.push_back(read_node(Message(bytes)));
  for (const SourcePtr& bytes : graph_def.message(graph::kLibrary).all_bytes(library::kFunctions)) {
    const Message stored(bytes);
    functions.emplace(stored.message(function::kSignature).string(op_def::kName), read_function(stored));
  }
}

const Function& Graph::function(const std::string& name) const {
  const auto found = functions.find(name);
  if (found == functions.end()) damaged("the graph calls the function {}, which it does not hold", quote(name));
  return found->second;
}

Message Graph::to_message() const {
  Message stored;
  write_nodes(*this, graph::kNodes, stored);
  Message used;
  std::set<std::string> seen;
  for (std::vector<const Body*> pending{this}; !pending.empty();) {
    const Body* body = pending.back();
    pending.pop_back();
    for (const Node& one : body->nodes) {
      std::vector<std::string> names = one.callees();
      // Old graphs call a function by using its name as an op.
      names.push_back(one.op);
      for (const std::string& name : names) {
        if (!functions.contains(name) || !seen.insert(name).second) continue;
        used.add_message(library::kFunctions, write_function(name, function(name)));
        pending.push_back(&function(name));
      }
    }
  }
  if (!seen.empty()) stored.add_message(graph::kLibrary, used);
  if (versions) stored.add_bytes(graph::kVersions, versions);
  return stored;
}

}  // namespace tensorkeep::tf
