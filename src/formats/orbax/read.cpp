#include <map>
#include <set>

#include "containers/json.h"
#include "containers/ocdbt.h"
#include "conventions/roles.h"
#include "core/limits.h"
#include "core/numbers.h"
#include "core/tree.h"
#include "formats/flax.h"
#include "formats/numpy.h"
#include "formats/orbax/orbax.h"
#include "formats/orbax/zarr.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace orbax {
namespace {

/// A leaf that stands for no array.
std::optional<Value> empty_value(const std::string& type) {
  if (type == "Dict") return Value::map();
  if (type == "List") return Value::list();
  if (type == "Tuple" || type == "NamedTuple") return Value::tuple();
  if (type == "None" || type == "placeholder") return Value();
  return std::nullopt;
}

/// A Python number was saved as an array without axes.
std::optional<Value> number_in(const Tensor& tensor) {
  if (!tensor.shape.empty() || !can_widen(tensor.dtype) || tensor.dtype == DType::kUInt64) return std::nullopt;
  return number_from(tensor.dtype, read_all(*tensor.source));
}

/// Builds a tree from the keys of its leaves, which may hold slashes.
class KeyedTree {
 public:
  void insert(const Value& keys, const Value& leaf) {
    constexpr int kIndexOfSequence = 1;
    if (keys.items().empty() || std::ssize(keys.items()) > limits::kNesting / 2)
      fail("it lies {} levels deep; the limit is 1 to {}", keys.items().size(), limits::kNesting / 2);
    Value parent = root_;
    for (const Value& key : keys.items()) {
      const bool is_last = &key == &keys.items().back();
      if (key["key_type"] == Value(kIndexOfSequence)) sequences_.insert(&parent.node());
      const auto [child, is_new] =
          children_.try_emplace({&parent.node(), key.at("key").str()}, is_last ? leaf : Value::map());
      if (!is_new && (is_last || !child->second.is(Value::Kind::kMap))) damaged("another leaf lies in its place");
      if (is_new) parent.add(key["key"], child->second);
      parent = child->second;
    }
  }

  Value finish() const { return with_sequences(root_); }

 private:
  Value with_sequences(const Value& value) const {
    if (!value.is(Value::Kind::kMap)) return value;
    bool is_list = sequences_.contains(&value.node());
    std::vector<Value> items;
    for (auto& [key, child] : value.node().entries) {
      if (key.str() != std::to_string(items.size())) is_list = false;
      child = with_sequences(child);
      items.push_back(child);
    }
    return is_list ? Value::list(std::move(items)) : value;
  }

  Value root_ = Value::map();
  std::map<std::pair<const Value::Node*, std::string>, Value> children_;
  std::set<const Value::Node*> sequences_;
};

/// How the arrays lay on devices. We need none of it, but a restore by Orbax does.
class Shardings final : public Origin {
 public:
  Shardings(std::shared_ptr<FileSystem> fs, std::string folder) : fs_(std::move(fs)), folder_(std::move(folder)) {}

  std::string summary() const override { return ""; }

  Value describe() const override {
    const std::string by_process = join_path(folder_, "array_metadatas");
    const std::vector<std::string> processes = fs_->list(by_process);
    check(join_path(folder_, "_sharding"));
    for (const std::string& name : processes) {
      if (name.starts_with("process_")) check(join_path(by_process, name));
    }
    return processes.empty() ? Value::map() : Value::map({{"processes", processes.size()}});
  }

 private:
  void check(const std::string& path) const {
    if (const auto json = fs_->read_if_present(path)) with_context(path, [&] { check_json(*json); });
  }

  std::shared_ptr<FileSystem> fs_;
  std::string folder_;
};

class ItemReader {
 public:
  explicit ItemReader(const Input& input) : input_(input), folder_(folder_of(input.path)) {}

  Checkpoint read() {
    const Value& json = input_.json();
    const bool is_database =
        json["use_ocdbt"].is_null() ? input_.fs.exists(join_path(folder_, kOcdbtManifest)) : json["use_ocdbt"].truthy();
    if (is_database)
      database_ = read_ocdbt([&](const std::string& path) { return input_.open_part(path, checkpoint_); });
    store_.find = [&](const std::string& key) { return is_database ? find_in_database(key) : find_file(key); };
    store_.is_dense = json["store_array_data_equal_to_fill_value"].truthy();
    for (const auto& [name, leaf] : json["tree_metadata"].entries())
      with_context(printable(name.str()), [&, &described = leaf] { add_leaf(described); });
    checkpoint_.tree = tree_.finish();
    checkpoint_.origin = std::make_shared<Shardings>(input_.fs.shared_from_this(), folder_);
    assign_jax_roles(checkpoint_);
    checkpoint_.step = step_of_train_state(checkpoint_);
    checkpoint_.description =
        text("Orbax, zarr {}{}", json["use_zarr3"].truthy() ? 3 : 2, is_database ? " in OCDBT" : "");
    if (store_.absent_chunks > 0 && !is_database) {
      checkpoint_.warnings.push_back(text(
          "{} not stored, and read as zeros: this Orbax left out chunks of zeros, so a lost file would look the same",
          count_of(store_.absent_chunks, "chunk")));
    }
    return std::move(checkpoint_);
  }

 private:
  SourcePtr find_in_database(const std::string& key) const {
    const auto found = database_.find(key);
    return found == database_.end() ? nullptr : found->second;
  }

  /// Opened when it is first read: most are the optimizer's.
  SourcePtr find_file(const std::string& key) {
    const std::string path = path_inside(folder_, key);
    const auto info = input_.fs.stat(path);
    if (!info || info->is_directory) return nullptr;
    checkpoint_.files.push_back(path);
    const auto open = [fs = input_.fs.shared_from_this(), path] { return fs->open(path); };
    return labelled(deferred_source(info->size, open), path);
  }

  void add_leaf(const Value& described) {
    const Value& keys = described.at("key_metadata");
    std::vector<std::string> words;
    for (const Value& key : keys.items()) words.push_back(key.at("key").str());
    tree_.insert(keys, value_of(described.at("value_metadata"), words));
  }

  Value value_of(const Value& described, const std::vector<std::string>& words) {
    const std::string type = described.at("value_type").str();
    if (const auto empty = empty_value(type)) return *empty;
    if (described["skip_deserialize"].truthy()) return aggregated(words);
    if (type == "string") return string_at(join(words, "."));
    Tensor tensor = open_array(store_, join(words, "."));
    if (const auto number = type == "scalar" ? number_in(tensor) : std::nullopt) return *number;
    return add_tensor(std::move(tensor), words);
  }

  Value add_tensor(Tensor tensor, const std::vector<std::string>& words) {
    tensor.name = join(words, "/");
    if (!names_.insert(tensor.name).second)
      fail("its keys and another leaf's both give the name {}", quote(tensor.name));
    return Value::tensor(checkpoint_.tensors.emplace_back(std::move(tensor)).name);
  }

  /// The name is taken for a JSON pointer.
  Value string_at(const std::string& name) {
    if (strings_.is_null())
      strings_ = parse_json(read_all(*input_.open_part("_strings.json", checkpoint_), limits::kHeaderBytes));
    const Value* found = &strings_;
    for (const std::string_view key : split(name, '/'))
      found = &found->at(replace_all(replace_all(key, "~1", "/"), "~0", "~"));
    return *found;
  }

  /// Before version 0.6, Orbax could put leaves into one file in Flax's format.
  Value aggregated(const std::vector<std::string>& words) {
    if (!aggregate_) {
      input_.open_part("checkpoint", checkpoint_);
      aggregate_ = flax_format().read(Input(input_.fs, checkpoint_.files.back()));
      if (!aggregate_) damaged("its file \"checkpoint\" is not msgpack");
    }
    const Value* found = &aggregate_->tree;
    for (const std::string& key : words)
      found = found->is_sequence() ? &found->item(parse_int(key).value_or(-1)) : &(*found)[key];
    if (found->is(Value::Kind::kTensor)) return add_tensor(aggregate_->at(found->str()), words);
    if (found->is_null() || found->has_node()) damaged("its file \"checkpoint\" lacks it");
    return *found;
  }

  const Input& input_;
  const std::string folder_;
  Checkpoint checkpoint_{.path = folder_};
  std::map<std::string, SourcePtr> database_;
  ArrayStore store_;
  KeyedTree tree_;
  std::set<std::string> names_;
  Value strings_;
  std::optional<Checkpoint> aggregate_;
};

std::optional<Checkpoint> read_item(const Input& input) {
  if (!input.json()["tree_metadata"].is(Value::Kind::kMap)) return std::nullopt;
  return ItemReader(input).read();
}

}  // namespace
}  // namespace orbax

Format orbax_format() {
  return {.name = "orbax",
          .read = orbax::read_item,
          .framework = Framework::kFlax,
          .expansion_ratio = limits::kZstdExpansionRatio,
          .written_as = "flax"};
}

}  // namespace tensorkeep
