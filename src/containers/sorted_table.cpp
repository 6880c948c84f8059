#include "containers/sorted_table.h"

#include <leveldb/env.h>
#include <leveldb/iterator.h>
#include <leveldb/options.h>
#include <leveldb/table.h>
#include <leveldb/table_builder.h>

#include <exception>
#include <mutex>

#include "core/limits.h"
#include "io/crc.h"
#include "io/cursor.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kFooterSize = 48;
constexpr std::size_t kTrailerSize = 5;
constexpr std::string_view kMagic = "\x57\xfb\x80\x8b\x24\x75\x47\xdb";
constexpr std::uint64_t kSnappyBestRatio = 32;

/// Serves blocks to LevelDB, and checks them first: our CRC is faster, and LevelDB trusts the sizes inside a block.
class BlockFile final : public leveldb::RandomAccessFile {
 public:
  explicit BlockFile(SourcePtr source) : source_(std::move(source)) {}

  leveldb::Status Read(std::uint64_t offset, std::size_t size, leveldb::Slice* result, char* scratch) const override {
    try {
      if (!fits(offset, size, source_->size())) damaged("a block of the table lies outside the file");
      source_->read(offset, std::as_writable_bytes(std::span(scratch, size)));
      if (offset + kFooterSize != source_->size()) check_block({scratch, size}, offset);
      *result = leveldb::Slice(scratch, size);
      return leveldb::Status::OK();
    } catch (...) {
      // LevelDB is built without exceptions.
      const std::scoped_lock lock(mutex_);
      failure_ = std::current_exception();
      return leveldb::Status::IOError("");
    }
  }

  void check(const leveldb::Status& status) const {
    source_->verify();
    if (status.ok()) return;
    const std::scoped_lock lock(mutex_);
    if (status.IsIOError() && failure_) std::rethrow_exception(failure_);
    damaged("the table is damaged ({})", status.ToString());
  }

 private:
  static void check_block(std::string_view block, std::uint64_t offset) {
    if (block.size() <= kTrailerSize || masked(crc(Crc::kCastagnoli, bytes_of(block.substr(0, block.size() - 4)))) !=
                                            load<std::uint32_t>(&block[block.size() - 4])) {
      damaged("the table is damaged: the block at byte {} fails its checksum", offset);
    }
    const bool compressed = block[block.size() - kTrailerSize] != 0;
    if (compressed && Cursor(borrowed_source(bytes_of(block))).varint() > kSnappyBestRatio * block.size()) {
      damaged("the table is damaged: the block at byte {} claims an impossible size", offset);
    }
  }

  SourcePtr source_;
  mutable std::mutex mutex_;
  mutable std::exception_ptr failure_;
};

class StringFile final : public leveldb::WritableFile {
 public:
  std::string content;

  leveldb::Status Append(const leveldb::Slice& data) override {
    content.append(data.data(), data.size());
    return {};
  }
  leveldb::Status Close() override { return {}; }
  leveldb::Status Flush() override { return {}; }
  leveldb::Status Sync() override { return {}; }
};

std::string_view view(const leveldb::Slice& slice) { return {slice.data(), slice.size()}; }

/// LevelDB would allocate what a handle says without a look at the file, and the footer has no checksum.
void check_handle(Cursor& handle, const Source& file) {
  const std::uint64_t offset = handle.varint();
  if (!fits(offset, handle.varint(), file.size() - kFooterSize))
    damaged("the table is damaged: a block lies outside the file");
}

}  // namespace

struct SortedTable::State {
  explicit State(SourcePtr source) : file(std::move(source)) {}

  std::unique_ptr<leveldb::Iterator> iterator() const {
    return std::unique_ptr<leveldb::Iterator>(table->NewIterator(leveldb::ReadOptions()));
  }

  BlockFile file;
  std::unique_ptr<leveldb::Table> table;
};

bool SortedTable::matches(const Source& file) {
  return file.size() >= kFooterSize && read_range(file, file.size() - kMagic.size(), kMagic.size()) == kMagic;
}

SortedTable::SortedTable(const SourcePtr& file) : state_(std::make_shared<State>(file)) {
  if (!matches(*file))
    damaged("the table's footer is missing from the end of the file ({} bytes)\n  hint: it looks cut short",
            file->size());
  Cursor footer(slice(file, file->size() - kFooterSize, kFooterSize));
  check_handle(footer, *file);
  check_handle(footer, *file);
  leveldb::Table* table = nullptr;
  const leveldb::Status status = leveldb::Table::Open(leveldb::Options(), &state_->file, file->size(), &table);
  state_->table.reset(table);
  state_->file.check(status);
}

std::optional<std::string> SortedTable::find(std::string_view key) const {
  const auto at = state_->iterator();
  at->Seek({key.data(), key.size()});
  state_->file.check(at->status());
  if (!at->Valid() || view(at->key()) != key) return std::nullopt;
  return at->value().ToString();
}

void SortedTable::for_each(const std::function<void(std::string_view, std::string_view)>& action) const {
  const auto at = state_->iterator();
  std::size_t count = 0;
  for (at->SeekToFirst(); at->Valid() && at->status().ok(); at->Next()) {
    if (++count > 2 * limits::kTensors || at->key().size() > 2 * limits::kNameBytes) {
      fail("the table is over the limit of {} entries, or of {} bytes in a name", limits::kTensors, limits::kNameBytes);
    }
    action(view(at->key()), view(at->value()));
  }
  state_->file.check(at->status());
}

std::string build_sorted_table(const std::map<std::string, std::string>& entries) {
  leveldb::Options options;
  options.compression = leveldb::kNoCompression;
  options.block_size = std::size_t{256} << 10;
  StringFile file;
  leveldb::TableBuilder builder(options, &file);
  for (const auto& [key, value] : entries) builder.Add(key, value);
  builder.Finish();
  return std::move(file.content);
}

}  // namespace tensorkeep
