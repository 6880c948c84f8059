#pragma once

#include "containers/sorted_table.h"
#include "formats/format.h"
#include "tensorkeep/formats/tf/object_graph.h"

namespace tensorkeep {

/// Reads V2 bundles, by their index, and V1 checkpoints. Writes V2.
Format tf_format();

namespace tf {

struct CheckpointOrigin final : Origin {
  std::optional<ObjectGraph> objects;
  /// The saved_model.pb or .meta file that goes with the variables, or empty.
  std::string graph_path;
  std::shared_ptr<FileSystem> fs;

  std::string summary() const override {
    return graph_path.empty() || graph_path.ends_with(".meta") ? "" : "the SavedModel's graph";
  }
  Value describe() const override;
  std::vector<Tensor> constants() const override;
};

/// The prefix that a checkpoint's file belongs to: "ckpt-5" for "ckpt-5.index", ".meta" or ".data-00000-of-00002",
/// and for the V1 shard "ckpt-5-00000-of-00002". Nothing for other names.
std::optional<std::string> prefix_of(std::string_view path);

/// The index, V1 file or first V1 shard of a prefix, if there is one.
std::optional<std::string> main_file(FileSystem& fs, const std::string& prefix);

std::string data_path(std::string_view prefix, std::int64_t shard, std::int64_t shards);

Checkpoint read_bundle(const Input& index, const SortedTable& table, const Message& header);
Checkpoint read_v1(const Input& first);
OutputPlan write_bundle(const Checkpoint& checkpoint, const Target& target);

/// Bundles store the elements of string and variant tensors with their lengths and checksums mixed in.
struct EncodedText {
  std::string bytes;
  std::uint32_t crc = 0;
};
EncodedText encode_text(DType dtype, const std::vector<std::string>& elements);
std::vector<std::string> decode_text(DType dtype, std::uint64_t count, const EncodedText& stored);

/// The fields of a bundle's header and of its entries.
namespace header {
inline constexpr int kShards = 1, kBigEndian = 2, kVersion = 3;
}
namespace entry {
inline constexpr int kDtype = 1, kShape = 2, kShard = 3, kOffset = 4, kSize = 5, kCrc = 6, kSlices = 7;
}

}  // namespace tf
}  // namespace tensorkeep
