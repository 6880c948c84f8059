#include "containers/ocdbt.h"

#include "core/limits.h"
#include "io/crc.h"
#include "io/cursor.h"
#include "io/zstd_frames.h"
#include "tensorkeep/core/text.h"

// Every table is stored column by column.

namespace tensorkeep {
namespace {

constexpr std::string_view kManifestMagic = "\x0c\xdb\x3a\x2a";
constexpr std::string_view kNodeMagic = "\x0c\xdb\x20\xde";

using Column = std::vector<std::uint64_t>;

Column read_column(Cursor& in, std::uint64_t rows) {
  if (rows > limits::kChunks) fail("a node has {} entries; the limit is {}", rows, limits::kChunks);
  Column column;
  for (std::uint64_t i = 0; i < rows; ++i) column.push_back(in.varint());
  return column;
}

/// Keys or paths, each of which repeats the start of the one before.
struct PrefixedTexts {
  std::vector<std::string> texts;
  /// For each, a number that lies between their lengths and their bytes. Empty where there is none.
  Column marks;
};

struct DataFile {
  std::string path;
  /// What the paths in a node that lies in it are relative to.
  std::string base;
};

class TreeReader {
 public:
  explicit TreeReader(const OpenDataFile& open) : open_(open) {}

  std::map<std::string, SourcePtr> read() {
    const std::string name(kOcdbtManifest);
    Cursor in = with_context(name, [&] { return body_of(*open_(name), kManifestMagic); });
    skip_settings(in);
    const std::vector<DataFile> files = read_files(in, "");
    const std::uint64_t versions = in.varint();
    if (read_column(in, versions).empty()) damaged("{} lists no version", name);
    const auto height = static_cast<std::uint8_t>(in.take(versions).back());
    const Column ids = read_column(in, versions);
    const Column offsets = read_column(in, versions);
    const Column sizes = read_column(in, versions);
    const bool is_empty = sizes.back() == UINT64_MAX;
    if (!is_empty) read_node(file_at(files, ids.back()), offsets.back(), sizes.back(), height, "");
    return std::move(values_);
  }

 private:
  /// A tree may name one node many times over, so what is counted is the work.
  void count(std::uint64_t bytes) {
    bytes_ += bytes;
    if (bytes_ > limits::kDocumentBytes) fail("its index is over the limit of {}", human_size(limits::kDocumentBytes));
  }

  Cursor body_of(const Source& stored, std::string_view magic) {
    constexpr std::size_t kMagicAndSize = 12;
    constexpr std::size_t kChecksum = 4;
    std::string bytes = read_all(stored, limits::kDocumentBytes);
    if (bytes.size() < kMagicAndSize + kChecksum || !bytes.starts_with(magic)) damaged("not a node of OCDBT");
    if (const auto size = load<std::uint64_t>(&bytes[magic.size()]); size != bytes.size())
      damaged("it has {} bytes, but was written with {}", bytes.size(), size);
    const auto checksum = load<std::uint32_t>(&bytes[bytes.size() - kChecksum]);
    bytes.resize(bytes.size() - kChecksum);
    if (crc(Crc::kCastagnoli, bytes_of(bytes)) != checksum) damaged("a node fails its checksum");
    count(std::max<std::uint64_t>(bytes.size(), kLeastNodeCost));
    Cursor in(memory_source(std::move(bytes)), kMagicAndSize);
    const std::uint64_t version = in.varint();
    const std::uint64_t compression = in.varint();
    if (version != 0 || compression > 1) fail("it is of a version of OCDBT that we do not read");
    if (compression == 0) return in;
    std::string body = read_all_zstd(*in.take_lazily(in.remaining()), limits::kDocumentBytes - bytes_);
    count(body.size());
    return Cursor(memory_source(std::move(body)));
  }

  static void skip_settings(Cursor& in) {
    constexpr std::size_t kUuid = 16;
    in.skip(kUuid);
    if (in.varint() != 0) fail("its manifests are numbered, which we do not read");
    // The largest inline value and the largest node, then the arity of the tree of versions.
    read_column(in, 2);
    in.skip(1);
    const bool has_level_of_compression = in.varint() != 0;
    if (has_level_of_compression) in.skip(sizeof(std::int32_t));
  }

  PrefixedTexts read_texts(Cursor& in, bool has_marks) {
    const std::uint64_t rows = in.varint();
    if (rows == 0) return {};
    const Column shared = read_column(in, rows - 1);
    const Column fresh = read_column(in, rows);
    PrefixedTexts read{.marks = read_column(in, has_marks ? rows : 0)};
    std::string current;
    for (std::size_t i = 0; i < rows; ++i) {
      if (i > 0 && shared[i - 1] > current.size()) damaged("a key repeats more than the one before it has");
      current.resize(i > 0 ? shared[i - 1] : 0);
      current += in.take(fresh[i]);
      if (has_marks && read.marks[i] > current.size()) damaged("a key is shorter than its prefix");
      count(current.size() + sizeof(std::string));
      read.texts.push_back(current);
    }
    return read;
  }

  std::vector<DataFile> read_files(Cursor& in, const std::string& base) {
    const PrefixedTexts paths = read_texts(in, true);
    std::vector<DataFile> files;
    for (std::size_t i = 0; i < paths.texts.size(); ++i) {
      count(2 * base.size());
      files.push_back({base + paths.texts[i], base + paths.texts[i].substr(0, paths.marks[i])});
    }
    return files;
  }

  static const DataFile& file_at(const std::vector<DataFile>& files, std::uint64_t id) {
    if (id >= files.size()) damaged("a node points to a file that it does not list");
    return files[id];
  }

  SourcePtr range_of(const DataFile& file, std::uint64_t offset, std::uint64_t size) {
    SourcePtr& opened = opened_[file.path];
    if (!opened) opened = open_(file.path);
    return with_context(printable(file.path), [&] { return slice(opened, offset, size); });
  }

  void read_node(const DataFile& file, std::uint64_t offset, std::uint64_t size, int height,
                 const std::string& prefix) {
    const SourcePtr stored = range_of(file, offset, size);
    Cursor in = with_context(printable(file.path), [&] { return body_of(*stored, kNodeMagic); });
    if (in.number<std::uint8_t>() != height) damaged("a node lies at another height than its parent says");
    const std::vector<DataFile> files = read_files(in, file.base);
    const PrefixedTexts keys = read_texts(in, height > 0);
    const std::size_t rows = keys.texts.size();
    count(rows * prefix.size());
    if (height == 0) return read_values(in, files, keys.texts, prefix);
    const Column ids = read_column(in, rows);
    const Column offsets = read_column(in, rows);
    const Column sizes = read_column(in, rows);
    for (std::size_t i = 0; i < rows; ++i)
      read_node(file_at(files, ids[i]), offsets[i], sizes[i], height - 1,
                prefix + keys.texts[i].substr(0, keys.marks[i]));
  }

  /// Small values lie in the leaf itself.
  void read_values(Cursor& in, const std::vector<DataFile>& files, const std::vector<std::string>& keys,
                   const std::string& prefix) {
    const Column sizes = read_column(in, keys.size());
    const Column is_outside = read_column(in, keys.size());
    const std::size_t outside = keys.size() - std::ranges::count(is_outside, 0);
    const Column ids = read_column(in, outside);
    const Column offsets = read_column(in, outside);
    std::size_t next = 0;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const SourcePtr value =
          is_outside[i] ? range_of(file_at(files, ids[next]), offsets[next], sizes[i]) : in.take_lazily(sizes[i]);
      if (is_outside[i]) ++next;
      if (!values_.emplace(prefix + keys[i], value).second) damaged("it holds the key {} twice", quote(keys[i]));
      if (values_.size() > limits::kChunks) fail("it holds more than the limit of {} chunks", limits::kChunks);
    }
  }

  static constexpr std::uint64_t kLeastNodeCost = 16 << 10;

  const OpenDataFile& open_;
  std::map<std::string, SourcePtr> opened_;
  std::map<std::string, SourcePtr> values_;
  std::uint64_t bytes_ = 0;
};

}  // namespace

std::map<std::string, SourcePtr> read_ocdbt(const OpenDataFile& open) { return TreeReader(open).read(); }

}  // namespace tensorkeep
