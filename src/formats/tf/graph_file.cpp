#include "formats/tf/graph_file.h"

#include <map>
#include <unordered_set>

#include "containers/json.h"
#include "core/limits.h"
#include "core/pattern.h"
#include "formats/tf/graph_fields.h"
#include "formats/tf/protos.h"
#include "io/lines.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace tf {
namespace {

bool is_graph(const Message& message) {
  static const Pattern kOp(R"([A-Za-z_][\w>]*$)");
  const SourcePtr first = message.bytes(graph::kNodes);
  if (!first) return false;
  const SourcePtr op = Message(first).bytes(node::kOp);
  return op && op->size() < limits::kNameBytes && kOp.match(read_all(*op));
}

std::optional<Message> parse(const Input& input) {
  static const Pattern kText(
      R"((?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+(?:(node|library|versions)|(meta_info_def|graph_def)|saved_model_schema_version|meta_graphs)\s*[:{<])");
  if (const auto start = kText.match(input.head)) {
    const char* type = "SavedModel";
    if (!(*start)[1].empty()) type = "GraphDef";
    if (!(*start)[2].empty()) type = "MetaGraphDef";
    return to_message(parse_protobuf_text(read_all(*input.file, limits::kDocumentBytes)), type, graph_schema());
  }
  return looks_like_protobuf(input.head, input.file->size(), meta_graph::kObjects) ? std::optional(Message(input.file))
                                                                                   : std::nullopt;
}

Value describe_tensor(const std::string& name, std::int64_t type, const std::optional<Message>& shape) {
  const bool known = shape && !shape->integer(kUnknownRank);
  return Value::map(
      {{"name", name}, {"dtype", type_name(type)}, {"shape", known ? Value::list_of(read_shape(*shape)) : Value()}});
}

Value describe_signature_part(const Message& signature, int field) {
  std::map<std::string, Value> sorted;
  for (const Message& entry : signature.messages(field)) {
    const Message info = entry.message(kValue);
    const Value described =
        describe_tensor(entry.string(kKey), info.integer(tensor_info::kDtype), info.message(tensor_info::kShape));
    described.add("tensor", info.string(tensor_info::kName));
    sorted[entry.string(kKey)] = described;
  }
  Value tensors = Value::list();
  for (const auto& entry : sorted) tensors.push_back(entry.second);
  return tensors;
}

struct GraphOrigin final : Origin {
  GraphFile file;

  std::string summary() const override { return "the TensorFlow graph"; }
  Value describe() const override { return file.describe(); }
};

std::optional<Checkpoint> read_constants(const Input& input) {
  auto file = GraphFile::read(input);
  if (!file) return std::nullopt;
  Checkpoint checkpoint{.description = "TensorFlow frozen graph"};
  std::size_t variables = 0;
  const std::vector<SourcePtr> nodes = file->graph().all_bytes(graph::kNodes);
  const auto is_constant = [](const SourcePtr& bytes) { return Message(bytes).string(node::kOp) == "Const"; };
  if (nodes.size() > limits::kTensors) check_tensor_count(std::ranges::count_if(nodes, is_constant));
  for (const SourcePtr& bytes : nodes) {
    const Message stored(bytes);
    const std::string op = stored.string(node::kOp);
    variables += op == "Variable" || op == "VariableV2" || op == "VarHandleOp";
    if (op != "Const") continue;
    const std::string name = stored.string(node::kName);
    const Message proto = stored.find_in_map(node::kAttributes, "value").value_or(Message()).message(attr::kTensor);
    if (dtype_from(proto.integer(1)) == DType::kVariant) {
      checkpoint.warnings.push_back(text("the constant {} is a variant, and is left out", quote(name)));
      continue;
    }
    checkpoint.tensors.push_back(with_context("constant " + quote(name), [&] { return read_tensor(proto); }));
    checkpoint.tensors.back().name = name;
  }
  if (variables > 0) {
    checkpoint.description = "TensorFlow graph";
    checkpoint.warnings.push_back(
        text("the graph is not frozen: the values of its {} lie in a checkpoint", count_of(variables, "variable")));
  }
  auto origin = std::make_shared<GraphOrigin>();
  origin->file = *std::move(file);
  checkpoint.origin = std::move(origin);
  return checkpoint;
}

/// Text is left out: it holds such things as the names of temporary files.
void add_constants(const std::vector<SourcePtr>& nodes, const std::string& prefix, std::vector<Tensor>& constants) {
  for (const SourcePtr& bytes : nodes) {
    const Message stored(bytes);
    if (stored.string(node::kOp) != "Const") continue;
    const Message proto = stored.find_in_map(node::kAttributes, "value").value_or(Message()).message(attr::kTensor);
    const auto dtype = dtype_from(proto.integer(1));
    if (!dtype || is_text(*dtype)) continue;
    constants.push_back(read_tensor(proto));
    constants.back().name = prefix + stored.string(node::kName);
  }
}

/// "serve" for "__inference_serve_1234", whose number changes with each export.
std::string lasting_name_of(const Message& function) {
  constexpr std::string_view kStart = "__inference_";
  std::string name = function.message(function::kSignature).string(op_def::kName);
  if (name.starts_with(kStart)) name.erase(0, kStart.size());
  const std::size_t last = name.rfind('_');
  if (last != std::string::npos && parse_int(name.substr(last + 1))) name.erase(last);
  return name;
}

}  // namespace

std::vector<Tensor> GraphFile::constants() const {
  const Message whole = graph();
  std::vector<Tensor> found;
  add_constants(whole.all_bytes(graph::kNodes), "", found);
  std::map<std::string, std::vector<Message>> functions;
  for (const Message& function : whole.message(graph::kLibrary).messages(library::kFunctions))
    functions[lasting_name_of(function)].push_back(function);
  for (auto& [name, namesakes] : functions) {
    // The library's order is arbitrary, but the numbers rise in the order of tracing.
    std::ranges::sort(namesakes, {}, [](const Message& function) {
      std::string numbered = function.message(function::kSignature).string(op_def::kName);
      return std::pair(numbered.size(), numbered);
    });
    for (std::size_t i = 0; i < namesakes.size(); ++i)
      add_constants(namesakes[i].all_bytes(function::kNodes), i == 0 ? name + "/" : text("{}#{}/", name, i + 1), found);
  }
  return found;
}

std::optional<GraphFile> GraphFile::read(const Input& input) {
  const auto whole = parse(input);
  if (!whole) return std::nullopt;
  if (is_graph(*whole)) return GraphFile{Message().add_message(meta_graph::kGraph, *whole)};
  const bool is_saved_model = !whole->bytes(saved_model::kVersion) && !whole->has(meta_graph::kSaver);
  if (!is_saved_model)
    return is_graph(whole->message(meta_graph::kGraph)) ? std::optional(GraphFile{*whole}) : std::nullopt;
  std::optional<GraphFile> chosen;
  for (const Message& candidate : whole->messages(saved_model::kMetaGraphs)) {
    const bool serves =
        candidate.message(meta_graph::kInfo).strings(meta_info::kTags) == std::vector<std::string>{"serve"};
    if ((serves || !chosen) && is_graph(candidate.message(meta_graph::kGraph))) chosen = GraphFile{candidate, true};
  }
  return chosen;
}

GraphFile GraphFile::open(FileSystem& fs, const std::string& path) {
  return with_context(path, [&] {
    const Input input(fs, path);
    refuse_utf16(input.head);
    auto file = read(input);
    if (!file) fail("not a TensorFlow graph");
    return *std::move(file);
  });
}

Message GraphFile::graph() const { return meta_graph.message(meta_graph::kGraph); }

Value GraphFile::describe() const {
  const Message whole = graph();
  Value facts = Value::map({{"nodes", whole.all_bytes(graph::kNodes).size()}});
  const Value signatures = Value::map();
  for (const Message& entry : meta_graph.messages(meta_graph::kSignatures)) {
    if (entry.string(kKey).starts_with("__saved_model")) continue;
    const Message one = entry.message(kValue);
    signatures.add(entry.string(kKey), Value::map({{"inputs", describe_signature_part(one, signature::kInputs)},
                                                   {"outputs", describe_signature_part(one, signature::kOutputs)}}));
  }
  if (!signatures.entries().empty()) {
    facts.add("signatures", signatures);
    return facts;
  }
  const Value inputs = Value::list();
  for (const SourcePtr& bytes : whole.all_bytes(graph::kNodes)) {
    const Message stored(bytes);
    if (stored.string(node::kOp) != "Placeholder") continue;
    const auto attribute = [&](const char* name) {
      return stored.find_in_map(node::kAttributes, name).value_or(Message());
    };
    const Message shape = attribute("shape").message(attr::kShape);
    // Before version 22, an empty shape meant an unknown one.
    const bool unknown = shape.fields().empty() && whole.message(graph::kVersions).integer(1) < 22;
    inputs.push_back(describe_tensor(stored.string(node::kName), attribute("dtype").integer(attr::kType),
                                     unknown ? std::nullopt : std::optional(shape)));
  }
  const Value outputs = Value::list();
  for (const std::string& name : likely_outputs(whole)) outputs.push_back(Value::map({{"name", name}}));
  facts.add("inputs", inputs);
  facts.add("outputs", outputs);
  return facts;
}

std::vector<std::string> likely_outputs(const Message& graph) {
  static const Pattern kHousekeepingOp(
      R"(Const$|NoOp|Placeholder|Variable|VarHandleOp|ReadVariableOp|\w*IsInit|IsVariableInit|Assign|\w*Apply|Save|Restore|Assert|\w*Summary|\w*Queue|Switch|Exit$|Initialize|LookupTableImport)");
  static const Pattern kHousekeepingName(
      R"((^|/)(gradients|save|report_uninitialized_\w+|Initializer)(_\d+)?/|/(read|switch_[tf]|pred_id)$)");
  std::unordered_set<std::string> used;
  std::vector<std::string> candidates;
  for (const SourcePtr& bytes : graph.all_bytes(graph::kNodes)) {
    const Message stored(bytes);
    const std::string name = stored.string(node::kName);
    if (kHousekeepingName.search(name)) continue;
    for (const std::string& input : stored.strings(node::kInputs)) {
      if (!input.starts_with('^')) used.insert(input.substr(0, input.find(':')));
    }
    if (!kHousekeepingOp.match(stored.string(node::kOp))) candidates.push_back(name);
  }
  std::erase_if(candidates, [&](const std::string& name) { return used.contains(name); });
  return candidates;
}

std::string suggest_outputs(const Message& graph) {
  // What a node is computed from: a bit for each placeholder, and one for any weights.
  constexpr std::uint64_t kWeights = 1;
  std::unordered_map<std::string, std::uint64_t> origins;
  std::uint64_t next_placeholder = 2;
  std::vector<std::string> names;
  const auto suggest = [&](const std::string& name) {
    if (std::ranges::count(names, name) == 0 && !contains(name, "gradients") && !contains(name, "/switch_"))
      names.push_back(name);
  };
  for (const SourcePtr& bytes : graph.all_bytes(graph::kNodes)) {
    const Message stored(bytes);
    const std::string op = stored.string(node::kOp);
    std::uint64_t origin = op.starts_with("Var") ? kWeights : 0;
    if (op == "Placeholder") origin = std::exchange(next_placeholder, next_placeholder << 1);
    std::vector<std::string> inputs = stored.strings(node::kInputs);
    std::uint64_t labels = 0;
    for (std::string& input : inputs) {
      input = input.substr(0, input.find(':'));
      origin |= origins[input];
      if ((origins[input] & kWeights) == 0) labels |= origins[input];
    }
    origins[stored.string(node::kName)] = origin;
    // A training graph ends in a loss. The prediction is what meets the labels on the way there.
    const bool compares = op == "Sub" || op == "SquaredDifference" || op == "Equal" || contains(op, "Loss") ||
                          contains(op, "CrossEntropy");
    for (const std::string& input : compares ? inputs : std::vector<std::string>()) {
      if (origins[input] > kWeights && (origins[input] & kWeights) != 0 && (labels & ~origins[input]) != 0)
        suggest(input);
    }
  }
  std::ranges::for_each(likely_outputs(graph), suggest);
  return names.empty() ? "no node looks like an output" : "the likely ones are " + some_of(names, 20);
}

std::optional<std::string> find_saved_model(FileSystem& fs, const std::string& folder) {
  for (const char* name : {"saved_model.pb", "saved_model.pbtxt"}) {
    if (fs.is_file(join_path(folder, name))) return join_path(folder, name);
  }
  return std::nullopt;
}

}  // namespace tf

Format graph_format() { return {.name = "graph", .read = tf::read_constants, .framework = Framework::kTensorFlow}; }

}  // namespace tensorkeep
