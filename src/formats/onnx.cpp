#include "formats/onnx.h"

#include <map>

#include "core/limits.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/containers/protobuf.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using D = DType;

constexpr DTypeCode<std::int64_t> kOnnxTypes[] = {
    {1, D::kFloat32},       {2, D::kUInt8},           {3, D::kInt8},          {4, D::kUInt16},
    {5, D::kInt16},         {6, D::kInt32},           {7, D::kInt64},         {8, D::kString},
    {9, D::kBool},          {10, D::kFloat16},        {11, D::kFloat64},      {12, D::kUInt32},
    {13, D::kUInt64},       {14, D::kComplex64},      {15, D::kComplex128},   {16, D::kBFloat16},
    {17, D::kFloat8E4M3FN}, {18, D::kFloat8E4M3FNUZ}, {19, D::kFloat8E5M2},   {20, D::kFloat8E5M2FNUZ},
    {21, D::kUInt4},        {22, D::kInt4},           {23, D::kFloat4E2M1FN}, {24, D::kFloat8E8M0FNU},
    {25, D::kUInt2},        {26, D::kInt2},
};

// Field numbers, from onnx.proto.
namespace model {
constexpr int kIrVersion = 1, kProducer = 2, kGraph = 7, kMetadata = 14, kFunction = 25, kLast = 26;
}
namespace graph {
constexpr int kNode = 1, kInitializer = 5, kInput = 11, kOutput = 12, kSparseInitializer = 15;
}
namespace attribute {
constexpr int kTensor = 5, kGraph = 6, kTensors = 10, kGraphs = 11;
}
namespace tensor {
constexpr int kDims = 1, kType = 2, kFloats = 4, kInt32s = 5, kStrings = 6, kInt64s = 7, kName = 8, kRaw = 9;
constexpr int kDoubles = 10, kUInt64s = 11, kExternalData = 13, kLocation = 14;
}  // namespace tensor
namespace node {
constexpr int kOutput = 2, kOp = 4, kAttribute = 5;
}
constexpr int kFunctionNode = 7;

constexpr std::uint64_t kLargestModel = INT32_MAX;
/// Smaller tensors stay in the model, where shape inference looks for them.
constexpr std::uint64_t kSmallestExternal = 1024;

/// `owner` is the node that has the tensor as an attribute; null for an initializer.
using TensorEdit = std::function<void(Message& stored, const Message* owner)>;

void edit_graph(Message& message, int node_field, const TensorEdit& edit, int depth);

void edit_attribute(Message& message, const Message& owner, const TensorEdit& edit, int depth) {
  for (const int field : {attribute::kTensor, attribute::kTensors}) {
    message.edit_each(field, [&](Message& stored) { return edit(stored, &owner), true; });
  }
  for (const int field : {attribute::kGraph, attribute::kGraphs}) {
    message.edit_each(field, [&](Message& inner) { return edit_graph(inner, graph::kNode, edit, depth + 1), true; });
  }
}

void edit_graph(Message& message, int node_field, const TensorEdit& edit, int depth) {
  if (depth > limits::kNesting / 4) fail("graphs nest deeper than the limit of {}", limits::kNesting / 4);
  if (node_field == graph::kNode) {
    if (message.has(graph::kSparseInitializer)) fail("it has sparse initializers, which are not supported");
    message.edit_each(graph::kInitializer, [&](Message& stored) { return edit(stored, nullptr), true; });
  }
  message.edit_each(node_field, [&](Message& edited) {
    const Message owner = edited;
    edited.edit_each(node::kAttribute, [&](Message& one) { return edit_attribute(one, owner, edit, depth), true; });
    return true;
  });
}

/// Goes through every tensor of a model, subgraphs and constants included, always in the same order.
void edit_tensors(Message& whole, const TensorEdit& edit) {
  whole.edit_each(model::kGraph, [&](Message& main) { return edit_graph(main, graph::kNode, edit, 0), true; });
  whole.edit_each(model::kFunction,
                  [&](Message& function) { return edit_graph(function, kFunctionNode, edit, 0), true; });
}

Value describe_values(const Message& main, int field, const Checkpoint* to_skip) {
  Value values = Value::list();
  const auto initializers = to_skip ? to_skip->by_name() : decltype(to_skip->by_name())();
  for (const Message& value : main.messages(field)) {
    if (initializers.contains(value.string(1))) continue;
    const Message type = value.message(2).message(1);
    const Value shape = Value::list();
    for (const Message& size : type.message(2).messages(1))
      shape.push_back(size.has(1) ? Value(size.integer(1)) : Value(size.string(2)));
    const auto dtype = dtype_for(kOnnxTypes, type.integer(1));
    values.push_back(
        Value::map({{"name", value.string(1)}, {"dtype", dtype ? name_of(*dtype) : "other"}, {"shape", shape}}));
  }
  return values;
}

bool holds_floats(const Message& stored) {
  const auto dtype = dtype_for(kOnnxTypes, stored.integer(tensor::kType));
  return dtype && is_float(*dtype);
}

/// Whether it is a Constant node's array of floats. Scalars are the numbers in the model's code.
bool may_be_weight(const Message& stored, const Message& owner) {
  return owner.string(node::kOp) == "Constant" && holds_floats(stored) && stored.has(tensor::kDims);
}

/// Some exporters, such as Paddle's, write weights as Constant nodes. Others use those only for what is never trained.
bool constants_hold_the_weights(Message whole) {
  double constants = 0;
  double initializers = 0;
  edit_tensors(whole, [&](const Message& stored, const Message* owner) {
    if (owner && !may_be_weight(stored, *owner)) return;
    (owner ? constants : initializers) += static_cast<double>(element_count(stored.integers(tensor::kDims)));
  });
  return constants > initializers;
}

bool has_quantised_ops(const Message& main) {
  static const Pattern kQuantised(R"([Qq]uantize|Integer|NBits|Bnb4|^Q[A-Z])");
  return std::ranges::any_of(main.messages(graph::kNode),
                             [](const Message& one) { return kQuantised.search(one.string(node::kOp)).has_value(); });
}

struct OnnxOrigin final : Origin {
  /// With the data of constants drawn in from external files.
  Message model;
  /// The listed tensors as they were read, in the order of edit_tensors().
  std::vector<Tensor> listed;
  bool lists_constants = false;
  bool external = false;
  Value facts;

  bool lists(const Message& stored, const Message* owner) const {
    return !owner || (lists_constants && may_be_weight(stored, *owner));
  }

  std::string summary() const override { return "the ONNX graph"; }
  Value describe() const override { return facts; }
};

void remove_data(Message& stored) {
  using namespace tensor;
  for (const int field : {kFloats, kInt32s, kInt64s, kRaw, kDoubles, kUInt64s, kExternalData, kLocation})
    stored.remove(field);
}

class OnnxReader {
 public:
  explicit OnnxReader(const Input& input) : input_(input) {}

  Checkpoint read(Message whole) {
    check_tensor_count(std::ranges::count(whole.message(model::kGraph).fields(), std::uint32_t{graph::kInitializer},
                                          &Message::Field::number));
    origin_->lists_constants = constants_hold_the_weights(whole);
    quantised_ = has_quantised_ops(whole.message(model::kGraph));
    edit_tensors(whole, [&](Message& stored, const Message* owner) {
      const std::string name = owner ? owner->string(node::kOutput) : stored.string(tensor::kName);
      with_context("tensor " + quote(name),
                   [&] { origin_->lists(stored, owner) ? add(name, stored) : draw_in(stored); });
    });
    for (const Message& entry : whole.messages(model::kMetadata))
      checkpoint_.metadata[entry.string(1)] = entry.string(2);
    const Message main = whole.message(model::kGraph);
    origin_->facts = Value::map({{"producer", whole.string(model::kProducer)},
                                 {"nodes", main.all_bytes(graph::kNode).size()},
                                 {"inputs", describe_values(main, graph::kInput, &checkpoint_)},
                                 {"outputs", describe_values(main, graph::kOutput, nullptr)}});
    origin_->model = std::move(whole.remove(model::kMetadata));
    origin_->listed = checkpoint_.tensors;
    origin_->external = !files_.empty();
    checkpoint_.origin = origin_;
    if (large_constants_ > 0) {
      checkpoint_.warnings.push_back(
          text("besides the weights, the graph's nodes hold {} of floats, which are not listed",
               count_of(large_constants_, "large constant")));
    }
    return std::move(checkpoint_);
  }

 private:
  static Tensor describe(const Message& stored) {
    const auto dtype = dtype_for(kOnnxTypes, stored.integer(tensor::kType));
    if (!dtype) fail("unknown ONNX type {}", stored.integer(tensor::kType));
    return {.dtype = *dtype, .shape = stored.integers(tensor::kDims)};
  }

  void add(const std::string& name, const Message& stored) {
    Tensor found = describe(stored);
    found.name = name;
    found.source = data_of(stored, found);
    if (found.dtype == D::kString) found.strings = [stored] { return stored.strings(tensor::kStrings); };
    // Subgraphs may reuse a name.
    if (const int uses = ++uses_[found.name]; uses > 1) found.name += text("#{}", uses);
    const bool holds_codes = (found.dtype == D::kInt8 || found.dtype == D::kUInt8) && found.shape.size() >= 2;
    found.encoded = name.ends_with("_quantized") || (quantised_ && holds_codes);
    checkpoint_.tensors.push_back(std::move(found));
  }

  void draw_in(Message& stored) {
    const Tensor constant = describe(stored);
    large_constants_ += is_float(constant.dtype) && constant.count() >= kSmallestExternal;
    if (stored.integer(tensor::kLocation) != 1) return;
    const SourcePtr data = data_of(stored, constant);
    remove_data(stored);
    stored.add_bytes(tensor::kRaw, data);
  }

  SourcePtr data_of(const Message& stored, const Tensor& described) {
    const std::uint64_t size = byte_size(described.dtype, described.shape);
    if (stored.integer(tensor::kLocation) == 1) return external_data(stored, size);
    if (const SourcePtr raw = stored.bytes(tensor::kRaw)) return raw;
    if (component_of(described.dtype) == D::kFloat32) return stored.fixed_array(tensor::kFloats);
    if (component_of(described.dtype) == D::kFloat64) return stored.fixed_array(tensor::kDoubles);
    return decoded_source(
        size,
        [stored, width = size_of(described.dtype)] {
          std::string bytes;
          for (const int field : {tensor::kInt32s, tensor::kInt64s, tensor::kUInt64s}) {
            for (const std::int64_t value : stored.integers(field))
              bytes.append(reinterpret_cast<const char*>(&value), width);
          }
          return bytes;
        },
        input_.file);
  }

  SourcePtr external_data(const Message& stored, std::uint64_t size) {
    std::map<std::string, std::string> where{{"offset", "0"}};
    for (const Message& entry : stored.messages(tensor::kExternalData)) where[entry.string(1)] = entry.string(2);
    SourcePtr& file = files_[where["location"]];
    if (!file) file = input_.open_part(where["location"], checkpoint_);
    if (where.contains("length") && where["length"] != std::to_string(size))
      damaged("its length is {}, but its shape needs {}", quote(where["length"]), size);
    return with_context(where["location"], [&] { return slice(file, parse_int(where["offset"]).value_or(-1), size); });
  }

  const Input& input_;
  Checkpoint checkpoint_{.description = "ONNX"};
  std::shared_ptr<OnnxOrigin> origin_ = std::make_shared<OnnxOrigin>();
  std::map<std::string, SourcePtr> files_;
  std::unordered_map<std::string, int> uses_;
  std::size_t large_constants_ = 0;
  bool quantised_ = false;
};

std::optional<Checkpoint> read_onnx(const Input& input) {
  if (!input.head.starts_with('\x08') || !looks_like_protobuf(input.head, input.file->size(), model::kLast))
    return std::nullopt;
  Message whole(input.file);
  if (!whole.bytes(model::kGraph) || !whole.has(model::kIrVersion)) return std::nullopt;
  return OnnxReader(input).read(std::move(whole));
}

Message string_entry(std::string key, std::string content) {
  return Message().add_string(1, std::move(key)).add_string(2, std::move(content));
}

OutputPlan write_onnx(const Checkpoint& checkpoint, const Target& target) {
  const auto* origin = checkpoint.origin_as<OnnxOrigin>();
  if (!origin) fail("ONNX is written only from ONNX: it needs a graph, which {} lacks", checkpoint.path);
  const auto tensors = checkpoint.by_name();
  const bool external = origin->external || origin->model.serialised()->size() > kLargestModel;
  const std::string data_path = target.path + ".data";
  Layout data;
  Message whole = origin->model;
  auto original = origin->listed.begin();
  edit_tensors(whole, [&](Message& stored, const Message* owner) {
    if (!origin->lists(stored, owner)) return;
    const Tensor& before = *original++;
    const auto found = tensors.find(before.name);
    if (found == tensors.end() || found->second->stored_name != before.name || found->second->dtype != before.dtype) {
      fail("the ONNX graph needs tensor {} as {}, so it cannot be dropped, renamed or cast", quote(before.name),
           name_of(before.dtype));
    }
    if (before.dtype == D::kString) return;
    const SourcePtr& source = found->second->source;
    remove_data(stored);
    if (!external || source->size() < kSmallestExternal) {
      stored.add_bytes(tensor::kRaw, source);
      return;
    }
    data.pad_to(source->size() >= (1 << 20) ? 1 << 16 : 64);
    stored.add_message(tensor::kExternalData, string_entry("location", base_name(data_path)));
    stored.add_message(tensor::kExternalData, string_entry("offset", std::to_string(data.size())));
    stored.add_message(tensor::kExternalData, string_entry("length", std::to_string(source->size())));
    stored.add_integer(tensor::kLocation, 1);
    data.add(source);
  });
  for (const auto& [key, content] : checkpoint.metadata)
    whole.add_message(model::kMetadata, string_entry(key, content));
  Layout main(whole.serialised());
  if (main.size() > kLargestModel) fail("the ONNX graph alone would pass protobuf's limit of 2 GiB");
  OutputPlan plan;
  if (data.size() > 0) plan.add(data_path, std::move(data));
  plan.add(target.path, std::move(main));
  return plan;
}

}  // namespace

Format onnx_format() {
  return {.name = "onnx",
          .extensions = {".onnx"},
          .default_file = "model.onnx",
          .read = read_onnx,
          .write = write_onnx,
          .holds = [](DType dtype) { return code_for(kOnnxTypes, dtype).has_value(); },
          .keeps_metadata = true,
          .framework = Framework::kOnnx};
}

}  // namespace tensorkeep
