#include <unordered_set>

#include "containers/pickle.h"
#include "conventions/file_names.h"
#include "core/tree.h"
#include "formats/torch/torch.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::torch {
namespace {

constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";
constexpr std::string_view kDataFile = "__0_0.distcp";

/// An instance of a dataclass.
Value record_of(std::string_view module, std::string_view name, Value state) {
  Value object = Value::object(Value::class_named(module, name), {});
  object.node().instance->allocated = true;
  object.node().instance->state = std::move(state);
  return object;
}

Value size_object(const Shape& shape) {
  return Value::object(Value::class_named("torch", "Size"), {Value::tuple({shape.begin(), shape.end()})});
}

Value description_of(const Tensor& tensor) {
  const Value layout = Value::object(Value::class_named("torch.serialization", "_get_layout"), {"torch.strided"});
  const Value contiguous = Value::object(Value::class_named(kMetadataModule, "_MEM_FORMAT_ENCODING"), {0});
  const Value dtype = Value::class_named("torch", name_of(tensor.dtype));
  const Value properties =
      record_of(kMetadataModule, "TensorProperties", Value::tuple({dtype, layout, false, contiguous, false}));
  const Value box =
      Value::map({{"offsets", size_object(Shape(tensor.shape.size()))}, {"sizes", size_object(tensor.shape)}});
  const Value chunks = Value::list({record_of(kMetadataModule, "ChunkStorageMetadata", box)});
  return record_of(kMetadataModule, "TensorStorageMetadata",
                   Value::map({{"properties", properties}, {"size", size_object(tensor.shape)}, {"chunks", chunks}}));
}

/// A NumPy array counts as any other object.
bool is_torch_tensor(const Value& value) { return value.is(Value::Kind::kTensor) && value["numpy"].is_null(); }

/// As PyTorch decides it: a list is stored as one value unless it holds tensors or maps.
bool is_flattened(const Value& value) {
  if (value.is(Value::Kind::kMap)) return true;
  return value.is(Value::Kind::kList) && std::ranges::any_of(value.items(), [](const Value& item) {
           return is_torch_tensor(item) || is_flattened(item);
         });
}

/// Writes as one rank would. Any number of ranks can load that.
class DistributedWriter {
 public:
  explicit DistributedWriter(const Checkpoint& checkpoint) : tensors_(checkpoint.by_name()) {}

  void add(const Value& value, std::vector<Value>& keys) {
    if (!is_flattened(value)) return add_item(value, keys);
    const bool is_map = value.is(Value::Kind::kMap);
    const std::size_t count = is_map ? value.entries().size() : value.items().size();
    for (std::size_t i = 0; i < count; ++i) {
      keys.push_back(is_map ? Value(key_text(value.entries()[i].first, i)) : Value(i));
      add(is_map ? value.entries()[i].second : value.item(i), keys);
      keys.pop_back();
    }
  }

  OutputPlan plan(const std::string& main_file) {
    const Value fields = Value::map({{"state_dict_metadata", descriptions_},
                                     {"planner_data", paths_},
                                     {"storage_data", places_},
                                     {"storage_meta", {}},
                                     {"version", "1.0.0"}});
    OutputPlan plan;
    plan.supersedes = [](const std::string& name) {
      return is_index_of_one_rank(name) || (name.starts_with("__") && name.ends_with(".distcp"));
    };
    plan.add(join_path(folder_of(main_file), kDataFile), std::move(data_));
    plan.add(main_file, Layout(write_pickle(record_of(kMetadataModule, "Metadata", fields), {}, {})));
    return plan;
  }

 private:
  void add_item(const Value& value, const std::vector<Value>& keys) {
    std::string name;
    for (const Value& key : keys) name += (name.empty() ? "" : ".") + key_text(key, 0);
    if (!names_.insert(name).second) fail("two of its keys would both be {} in a distributed checkpoint", quote(name));
    const bool is_tensor = is_torch_tensor(value);
    Checkpoint item{.tree = is_tensor ? Value::tensor(value.str()) : value};
    visit(item.tree, [&](const Value& inner, const std::string&) {
      if (inner.is(Value::Kind::kTensor)) item.tensors.emplace_back(*tensors_.at(inner.str())).view.reset();
      return true;
    });
    const Value index = Value::map({{"fqn", name}, {"index", is_tensor ? Value(0) : Value()}});
    if (is_tensor) index.add("offset", size_object(Shape(item.tensors[0].shape.size())));
    descriptions_.add(
        name, is_tensor ? description_of(item.tensors[0]) : record_of(kMetadataModule, "BytesStorageMetadata", {}));
    paths_.add(name, Value::tuple(keys));
    const Layout zip = zip_of(item.tree, item);
    const Value place = Value::map({{"relative_path", kDataFile}, {"offset", data_.size()}, {"length", zip.size()}});
    places_.add(record_of(kMetadataModule, "MetadataIndex", index),
                record_of("torch.distributed.checkpoint.filesystem", "_StorageInfo", place));
    data_.append(zip);
  }

  std::unordered_map<std::string_view, const Tensor*> tensors_;
  std::unordered_set<std::string> names_;
  Value descriptions_ = Value::map();
  Value paths_ = Value::map();
  Value places_ = Value::map();
  Layout data_;
};

OutputPlan write_distributed(const Checkpoint& checkpoint, const Target& target) {
  const Value tree = checkpoint.structure();
  if (!tree.is(Value::Kind::kMap))
    fail("a distributed checkpoint must be a dict\n  hint: --model-only writes the weights alone");
  DistributedWriter writer(checkpoint);
  std::vector<Value> keys;
  writer.add(tree, keys);
  return writer.plan(target.path);
}

}  // namespace

Format distributed_format() {
  return {.name = "dcp",
          .default_file = ".metadata",
          // Its index is a pickle, which torch_format() reads.
          .read = [](const Input&) { return std::optional<Checkpoint>(); },
          .write = write_distributed,
          .holds =
              [](DType dtype) {
                return holds(dtype) && !name_of(dtype).starts_with('q') && info(dtype).block_elements == 1;
              },
          .keeps = Keeps::kObjects,
          .framework = Framework::kPyTorch};
}

}  // namespace tensorkeep::torch
