#include <map>

#include "core/limits.h"
#include "core/views.h"
#include "formats/tf/checkpoint.h"
#include "formats/tf/protos.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

class BundleReader {
 public:
  BundleReader(const Input& index, const Message& header) : big_endian_(header.integer(header::kBigEndian) != 0) {
    const std::int64_t count = header.integer(header::kShards);
    if (count < 0 || count > 99'999) damaged("the index claims {} data shards", count);
    for (std::int64_t shard = 0; shard < count; ++shard) {
      shard_names_.push_back(base_name(data_path(without_suffix(index.path, ".index"), shard, count)));
      shards_.push_back(index.open_part(shard_names_.back(), checkpoint_));
      if (shards_.back()->size() == 0)
        checkpoint_.warnings.push_back(text("the shard {} is empty", quote(shard_names_.back())));
    }
  }

  Checkpoint read(const SortedTable& table) {
    std::vector<std::pair<std::string, Message>> named;
    table.for_each([&](std::string_view key, std::string_view value) {
      if (key.starts_with('\0')) {
        slices_.emplace(key, Message(std::string(value)));
      } else if (!key.empty()) {
        named.emplace_back(key, Message(std::string(value)));
        if (named.size() == limits::kValuesBeforeCounting) check_tensor_count(count_tensors(table));
      }
    });
    std::ranges::stable_sort(named, {}, [](const auto& one) {
      return std::pair(one.second.integer(entry::kShard), one.second.integer(entry::kOffset));
    });
    for (const auto& one : named) {
      checkpoint_.tensors.push_back(
          with_context("tensor " + quote(one.first), [&] { return tensor_from(one.first, one.second); }));
    }
    return std::move(checkpoint_);
  }

 private:
  static std::uint64_t count_tensors(const SortedTable& table) {
    std::uint64_t count = 0;
    table.for_each([&](std::string_view key, std::string_view) { count += !key.empty() && !key.starts_with('\0'); });
    return count;
  }

  Tensor tensor_from(const std::string& name, const Message& stored) {
    const auto dtype = dtype_from(stored.integer(entry::kDtype));
    if (!dtype) fail("its dtype, {}, is not supported", type_name(stored.integer(entry::kDtype)));
    Tensor tensor{.name = name, .dtype = *dtype, .shape = read_shape(stored.message(entry::kShape))};
    std::vector<Piece> pieces;
    std::vector<ReadStrings> texts;
    const auto add = [&](const Message& part, Shape start, Shape shape) {
      if (is_text(*dtype)) texts.push_back(text_of(part, *dtype, element_count(shape)));
      pieces.push_back({std::move(start), std::move(shape), is_text(*dtype) ? nullptr : numbers_of(part, *dtype)});
    };
    for (const Message& proto : stored.messages(entry::kSlices)) {
      Slice slice(name, proto, tensor.shape);
      const auto part = slices_.find(slice.key);
      if (part == slices_.end()) damaged("its slice at {} is missing from the index", to_string(slice.start));
      add(part->second, std::move(slice.start), std::move(slice.shape));
    }
    if (pieces.empty()) add(stored, Shape(tensor.shape.size()), tensor.shape);
    if (is_text(*dtype)) {
      tensor.source = memory_source({});
      tensor.strings = assemble_strings(std::move(pieces), std::move(texts), tensor.shape);
    } else {
      tensor.source = assemble(std::move(pieces), size_of(*dtype), tensor.shape);
    }
    return tensor;
  }

  SourcePtr stored_bytes(const Message& stored) const {
    const auto shard = static_cast<std::uint64_t>(stored.integer(entry::kShard));
    if (shard >= shards_.size()) damaged("it lies in shard {}, but there are {}", shard, shards_.size());
    const auto offset = static_cast<std::uint64_t>(stored.integer(entry::kOffset));
    const auto size = static_cast<std::uint64_t>(stored.integer(entry::kSize));
    if (!fits(offset, size, shards_[shard]->size())) {
      damaged("it ends at byte {}, but the shard {} {}\n  hint: it looks cut short", offset + size,
              quote(shard_names_[shard]),
              shards_[shard]->size() == 0 ? "is empty" : text("has {} bytes", shards_[shard]->size()));
    }
    return slice(shards_[shard], offset, size);
  }

  static std::uint32_t crc_of(const Message& stored) {
    return unmasked(static_cast<std::uint32_t>(stored.integer(entry::kCrc)));
  }

  SourcePtr numbers_of(const Message& stored, DType dtype) const {
    return byte_swapped(checksummed(stored_bytes(stored), Crc::kCastagnoli, crc_of(stored)),
                        big_endian_ ? size_of(component_of(dtype)) : 1);
  }

  ReadStrings text_of(const Message& stored, DType dtype, std::uint64_t count) const {
    return [dtype, count, bytes = stored_bytes(stored), crc = crc_of(stored)] {
      return decode_text(dtype, count, {read_all(*bytes, limits::kDocumentBytes), crc});
    };
  }

  bool big_endian_;
  Checkpoint checkpoint_{.description = "TensorFlow V2 checkpoint"};
  std::vector<std::string> shard_names_;
  std::vector<SourcePtr> shards_;
  std::map<std::string, Message, std::less<>> slices_;
};

}  // namespace

Checkpoint read_bundle(const Input& index, const SortedTable& table, const Message& header) {
  return BundleReader(index, header).read(table);
}

}  // namespace tensorkeep::tf
