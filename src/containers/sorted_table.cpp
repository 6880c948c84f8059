// A table is its blocks of entries, a block that indexes them, and a footer that says where that one lies.
//
//   block  = entry..., the offset of each entry that shares nothing, the count of those; then its compression, its CRC
//   entry  = bytes shared with the key before, further bytes of the key, bytes of the value; those bytes
//   index  = a block whose keys are at or after each block's last, and whose values are the blocks' offsets and sizes

#include "containers/sorted_table.h"

#include <algorithm>

#include "containers/snappy.h"
#include "core/limits.h"
#include "io/crc.h"
#include "io/cursor.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kFooterSize = 48;
constexpr std::size_t kTrailerSize = 5;
constexpr std::string_view kMagic = "\x57\xfb\x80\x8b\x24\x75\x47\xdb";

struct BlockPlace {
  std::uint64_t offset;
  /// Without the trailer.
  std::uint64_t size;
};

BlockPlace take_block_place(Cursor& in, const Source& file) {
  const std::uint64_t offset = in.varint();
  const std::uint64_t size = in.varint();
  if (size > file.size() || !fits(offset, size + kTrailerSize, file.size() - kFooterSize))
    damaged("the table is damaged: a block lies outside the file");
  return {offset, size};
}

std::string read_block(const Source& file, const BlockPlace& place) {
  std::string block = read_range(file, place.offset, place.size + kTrailerSize);
  file.verify();
  if (masked(crc(Crc::kCastagnoli, bytes_of(block).first(place.size + 1))) !=
      load<std::uint32_t>(&block[place.size + 1]))
    damaged("the table is damaged: the block at byte {} fails its checksum", place.offset);
  const auto compression = static_cast<std::uint8_t>(block[place.size]);
  if (compression > 1)
    damaged("the table's block at byte {} has the unknown compression {}", place.offset, compression);
  block.resize(place.size);
  return compression == 1 ? from_snappy(block) : std::move(block);
}

void for_each_in_block(std::string_view block, const std::function<void(std::string_view, std::string_view)>& action) {
  constexpr std::uint64_t kWord = sizeof(std::uint32_t);
  const std::uint64_t restarts = block.size() < kWord ? 0 : load<std::uint32_t>(&block[block.size() - kWord]);
  if ((restarts + 1) * kWord > block.size()) damaged("the table is damaged: a block is too short");
  Cursor in(borrowed_source(bytes_of(block).first(block.size() - (restarts + 1) * kWord)));
  for (std::string key; !in.at_end();) {
    const std::uint64_t shared = in.varint();
    const std::uint64_t further = in.varint();
    const std::uint64_t value_size = in.varint();
    if (shared > key.size()) damaged("the table is damaged: a key shares more than the one before it has");
    key.resize(shared);
    key += in.take(further);
    if (key.size() > 2 * limits::kNameBytes)
      fail("the table is over the limit of {} bytes in a key", 2 * limits::kNameBytes);
    action(key, in.take(value_size));
  }
}

std::size_t shared_start(std::string_view a, std::string_view b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

class BlockWriter {
 public:
  explicit BlockWriter(std::size_t restart_every) : restart_every_(restart_every) {}

  const std::string& last_key() const { return last_key_; }
  std::size_t size() const { return entries_.size() + (restarts_.size() + 1) * sizeof(std::uint32_t); }

  void add(std::string_view key, std::string_view value) {
    const bool restarts = count_ > 0 && count_ % restart_every_ == 0;
    if (restarts) restarts_.push_back(static_cast<std::uint32_t>(entries_.size()));
    const std::size_t shared = restarts ? 0 : shared_start(last_key_, key);
    for (const std::size_t size : {shared, key.size() - shared, value.size()}) append_varint(entries_, size);
    entries_.append(key.substr(shared)).append(value);
    last_key_ = key;
    ++count_;
  }

  /// Returns its place, encoded.
  std::string append_to(std::string& table) const {
    const std::size_t offset = table.size();
    table += entries_;
    for (const std::uint32_t restart : restarts_) append(table, restart);
    append(table, static_cast<std::uint32_t>(restarts_.size()));
    table += '\0';
    append(table, masked(crc(Crc::kCastagnoli, bytes_of(table).subspan(offset))));
    std::string place;
    append_varint(place, offset);
    append_varint(place, size());
    return place;
  }

 private:
  std::size_t restart_every_;
  std::size_t count_ = 0;
  std::string entries_;
  std::vector<std::uint32_t> restarts_{0};
  std::string last_key_;
};

/// A short key from `last` up to, but not including, `next`: the one that TensorFlow chooses.
std::string key_between(const std::string& last, const std::string* next) {
  const std::size_t at = next ? shared_start(last, *next) : last.find_first_not_of('\xff');
  if (at >= last.size()) return last;
  const int raised = static_cast<std::uint8_t>(last[at]) + 1;
  if (next && raised >= static_cast<std::uint8_t>((*next)[at])) return last;
  return last.substr(0, at) + static_cast<char>(raised);
}

}  // namespace

struct SortedTable::Index {
  /// No key of a block comes after its own here.
  std::vector<std::string> keys;
  std::vector<BlockPlace> places;
};

bool SortedTable::matches(const Source& file) {
  return file.size() >= kFooterSize && read_range(file, file.size() - kMagic.size(), kMagic.size()) == kMagic;
}

SortedTable::SortedTable(const SourcePtr& file) : file_(file) {
  if (!matches(*file))
    damaged("the table's footer is missing from the end of the file ({} bytes)\n  hint: it looks cut short",
            file->size());
  Cursor footer(slice(file, file->size() - kFooterSize, kFooterSize));
  // The first block is of filters, which TensorFlow does not use.
  take_block_place(footer, *file);
  Index index;
  std::uint64_t key_bytes = 0;
  for_each_in_block(read_block(*file, take_block_place(footer, *file)), [&](std::string_view key,
                                                                            std::string_view value) {
    Cursor in(borrowed_source(bytes_of(value)));
    const BlockPlace place = take_block_place(in, *file);
    if (!index.places.empty() && (place.offset < index.places.back().offset + index.places.back().size + kTrailerSize ||
                                  key <= index.keys.back()))
      damaged("the table is damaged: its blocks are out of order");
    key_bytes += key.size();
    if (key_bytes > limits::kHeaderBytes)
      fail("the table's index is over the limit of {}", human_size(limits::kHeaderBytes));
    index.keys.emplace_back(key);
    index.places.push_back(place);
  });
  index_ = std::make_shared<const Index>(std::move(index));
}

std::optional<std::string> SortedTable::find(std::string_view key) const {
  const auto block = static_cast<std::size_t>(std::ranges::lower_bound(index_->keys, key) - index_->keys.begin());
  if (block == index_->keys.size()) return std::nullopt;
  std::optional<std::string> found;
  for_each_in_block(read_block(*file_, index_->places[block]), [&](std::string_view stored, std::string_view value) {
    if (stored == key) found = value;
  });
  return found;
}

void SortedTable::for_each(const std::function<void(std::string_view, std::string_view)>& action) const {
  std::size_t count = 0;
  for (const BlockPlace& place : index_->places) {
    for_each_in_block(read_block(*file_, place), [&](std::string_view key, std::string_view value) {
      if (++count > 2 * limits::kTensors) fail("the table is over the limit of {} entries", 2 * limits::kTensors);
      action(key, value);
    });
  }
}

std::string build_sorted_table(const std::map<std::string, std::string>& entries) {
  constexpr std::size_t kBlockSize = std::size_t{256} << 10;
  constexpr std::size_t kRestartEvery = 16;
  std::string table;
  BlockWriter index(1);
  BlockWriter block(kRestartEvery);
  for (auto entry = entries.begin(); entry != entries.end();) {
    block.add(entry->first, entry->second);
    const std::string* next = ++entry == entries.end() ? nullptr : &entry->first;
    if (next && block.size() < kBlockSize) continue;
    index.add(key_between(block.last_key(), next), block.append_to(table));
    block = BlockWriter(kRestartEvery);
  }
  std::string footer = BlockWriter(1).append_to(table);
  footer += index.append_to(table);
  footer.resize(kFooterSize - kMagic.size());
  return table.append(footer).append(kMagic);
}

}  // namespace tensorkeep
