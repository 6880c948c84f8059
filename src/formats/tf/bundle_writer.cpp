#include <map>

#include "formats/tf/checkpoint.h"
#include "formats/tf/protos.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

struct Entry {
  std::string name;
  Message message;
  /// Known only once the data has been written.
  std::function<std::uint32_t()> crc;
};

/// The tensors, with an object graph that matches their names.
std::vector<Tensor> with_object_graph(const Checkpoint& checkpoint) {
  const auto* origin = checkpoint.origin_as<CheckpointOrigin>();
  if (!origin || !origin->objects) return checkpoint.tensors;
  std::vector<Tensor> tensors;
  std::unordered_map<std::string, std::string> new_keys;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.stored_name == kObjectGraphKey) continue;
    new_keys.emplace(tensor.stored_name, tensor.name);
    tensors.push_back(tensor);
  }
  tensors.push_back(make_string_tensor(std::string(kObjectGraphKey), {}, {origin->objects->rewritten(new_keys)}));
  return tensors;
}

Entry add_tensor(const Tensor& tensor, std::size_t shard, Layout& data) {
  if (tensor.name.empty() || tensor.name.starts_with('\0'))
    fail("TensorFlow cannot hold a tensor named {}", quote(tensor.name));
  Entry result{.name = tensor.name};
  const std::uint64_t offset = data.size();
  if (is_text(tensor.dtype)) {
    EncodedText encoded = encode_text(tensor.dtype, tensor.strings());
    result.crc = [crc = encoded.crc] { return crc; };
    data.add(std::move(encoded.bytes));
  } else {
    const ChecksummedPtr summed = checksummed(tensor.source, Crc::kCastagnoli);
    result.crc = [summed] { return summed->checksum(); };
    data.add(summed);
  }
  result.message.add_integer(entry::kDtype, code_of(tensor.dtype).value_or(0))
      .add_message(entry::kShape, shape_message(tensor.shape))
      .add_integer(entry::kShard, static_cast<std::int64_t>(shard))
      .add_integer(entry::kOffset, static_cast<std::int64_t>(offset))
      .add_integer(entry::kSize, static_cast<std::int64_t>(data.size() - offset));
  return result;
}

std::string build_index(const std::vector<Entry>& entries, std::size_t shards) {
  std::map<std::string, std::string> table;
  table[""] = Message()
                  .add_integer(header::kShards, static_cast<std::int64_t>(shards))
                  .add_message(header::kVersion, Message().add_integer(1, 1))
                  .to_string();
  for (const Entry& one : entries) {
    table[one.name] = Message(one.message).add({entry::kCrc, Message::Wire::kFixed32, masked(one.crc())}).to_string();
  }
  return build_sorted_table(table);
}

}  // namespace

OutputPlan write_bundle(const Checkpoint& checkpoint, const Target& target) {
  const std::string prefix = without_suffix(target.path, ".index");
  const std::vector<Tensor> tensors = with_object_graph(checkpoint);
  const auto shards = split_into_shards(tensors, target.shard_size);
  OutputPlan plan;
  std::vector<Entry> entries;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    Layout data;
    for (const Tensor& tensor : shards[shard]) entries.push_back(add_tensor(tensor, shard, data));
    plan.add(data_path(prefix, static_cast<std::int64_t>(shard), std::ssize(shards)), std::move(data));
  }
  plan.add_later(prefix + ".index",
                 [entries = std::move(entries), count = shards.size()] { return Layout(build_index(entries, count)); });
  plan.supersedes = [own = base_name(prefix)](const std::string& name) {
    return name == own || (prefix_of(name) == own && !name.ends_with(".meta"));
  };
  return plan;
}

}  // namespace tensorkeep::tf
