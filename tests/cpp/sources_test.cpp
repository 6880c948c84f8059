#include <zstd.h>

#include <atomic>
#include <numeric>

#include "core/view_batches.h"
#include "core/views.h"
#include "io/checksummed.h"
#include "io/layout.h"
#include "io/zstd_frames.h"
#include "support.h"

namespace tensorkeep::testing {
namespace {

/// Reads in pieces of random sizes, in random order.
std::string read_at_random(const Source& source, std::mt19937& random) {
  std::vector<std::pair<std::size_t, std::size_t>> pieces;
  for (std::size_t at = 0; at < source.size(); at += pieces.back().second) {
    pieces.emplace_back(at, std::min(1 + random() % (source.size() / 3 + 1), source.size() - at));
  }
  std::ranges::shuffle(pieces, random);
  std::string bytes(source.size(), '\0');
  for (const auto& [at, size] : pieces) source.read(at, writable(bytes).subspan(at, size));
  return bytes;
}

/// One element at a time, from the definition.
std::string gathered(const std::string& storage, std::size_t width, const Shape& shape, const Shape& strides,
                     std::int64_t offset) {
  std::string bytes;
  for (std::uint64_t flat = 0; flat < element_count(shape); ++flat) {
    std::uint64_t at = offset;
    for (std::uint64_t axis = shape.size(), rest = flat; axis-- > 0; rest /= shape[axis])
      at += rest % shape[axis] * strides[axis];
    bytes += storage.substr(at * width, width);
  }
  return bytes;
}

std::string zstd_frame(const std::string& content) {
  std::string frame(ZSTD_compressBound(content.size()), '\0');
  frame.resize(ZSTD_compress(frame.data(), frame.size(), content.data(), content.size(), 1));
  return frame;
}

/// Like a file, its bytes must be asked for. It counts them.
class CountedStorage final : public DerivedSource {
 public:
  explicit CountedStorage(const SourcePtr& bytes) : DerivedSource(bytes, bytes->size()) {}

  mutable std::atomic<std::uint64_t> bytes_read = 0;

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    bytes_read += out.size();
    inner().read(offset, out);
  }
};

std::shared_ptr<CountedStorage> counted_storage(std::string bytes) {
  return std::make_shared<CountedStorage>(memory_source(std::move(bytes)));
}

TEST(Views, AnyStridesGiveCOrder) {
  std::mt19937 random(1);
  const std::string storage = random_bytes(random, 1 << 20);
  const SourcePtr sources[] = {memory_source(storage), counted_storage(storage)};
  for (int trial = 0; trial < 300; ++trial) {
    const std::size_t width = 1 << (random() % 4);
    Shape shape(random() % 5);
    Shape strides;
    for (std::int64_t& size : shape) {
      size = static_cast<std::int64_t>(1 + random() % 7);
      strides.push_back(static_cast<std::int64_t>(random() % (random() % 2 ? 5 : 5000)));
    }
    const auto offset = static_cast<std::int64_t>(random() % 100);
    ASSERT_EQ(read_at_random(*strided(sources[trial % 2], width, shape, strides, offset), random),
              gathered(storage, width, shape, strides, offset))
        << trial;
  }
}

TEST(Views, AnyViewsInBatchesGiveCOrder) {
  std::mt19937 random(7);
  const std::string storage = random_bytes(random, 1 << 22);
  const SourcePtr source = counted_storage(storage);
  for (int trial = 0; trial < 100; ++trial) {
    ViewBatches batches;
    std::vector<std::pair<SourcePtr, std::string>> views;
    for (int family = 0; family < 3; ++family) {
      const std::size_t width = 1 << (random() % 4);
      Shape shape(1 + random() % 3);
      Shape strides;
      for (std::int64_t& size : shape) {
        size = static_cast<std::int64_t>(1 + random() % 7);
        strides.push_back(static_cast<std::int64_t>(random() % (random() % 2 ? 50 : 25'000)));
      }
      for (int member = 0; member < 5; ++member) {
        const auto offset = static_cast<std::int64_t>(random() % 3000);
        shape.back() = random() % 3 == 0 ? static_cast<std::int64_t>(1 + random() % 7) : shape.back();
        views.emplace_back(batches.strided(source, width, shape, strides, offset),
                           gathered(storage, width, shape, strides, offset));
      }
    }
    std::ranges::shuffle(views, random);
    for (const auto& [view, expected] : views) ASSERT_EQ(read_at_random(*view, random), expected) << trial;
  }
}

TEST(Views, ManyViewsOfOneStorageReadItAboutOnce) {
  constexpr std::int64_t kRows = 600;
  constexpr std::int64_t kColumns = 400;
  const struct {
    const char* name;
    Shape shape, strides;
    std::int64_t step;
    bool is_compressed;
  } cases[] = {
      {"columns", {kRows}, {kColumns}, 1, false},
      {"transposed bands of columns", {4, kRows}, {1, kColumns}, 4, false},
      {"columns of two wide slabs", {2, kRows / 2 - 1}, {kRows / 2 * kColumns, kColumns}, 1, false},
      {"columns of a compressed storage", {kRows}, {kColumns}, 1, true},
  };
  std::mt19937 random(8);
  const std::string storage = random_bytes(random, 4 * kRows * kColumns);
  for (const auto& c : cases) {
    SCOPED_TRACE(c.name);
    const auto stored = counted_storage(c.is_compressed ? zstd_frame(storage) : storage);
    const SourcePtr source = checksummed(c.is_compressed ? from_zstd(stored, storage.size()) : stored, Crc::kZip,
                                         crc(Crc::kZip, bytes_of(storage)));
    ViewBatches batches;
    std::vector<std::pair<std::int64_t, SourcePtr>> views;
    for (std::int64_t offset = 0; offset < kColumns; offset += c.step)
      views.emplace_back(offset, batches.strided(source, 4, c.shape, c.strides, offset));
    std::ranges::shuffle(views, random);
    for (const auto& [offset, view] : views)
      ASSERT_EQ(read_all(*view), gathered(storage, 4, c.shape, c.strides, offset));
    EXPECT_LE(stored->bytes_read, 2 * storage.size());
  }
}

TEST(Views, ViewsInBatchesStillVerifyTheirStorage) {
  const SourcePtr source = checksummed(counted_storage(std::string(40'000, 'x')), Crc::kZip, 1);
  ViewBatches batches;
  const SourcePtr first = batches.strided(source, 4, {100}, {100}, 0);
  const SourcePtr second = batches.strided(source, 4, {100}, {100}, 1);
  EXPECT_TRUE(throws<DamagedError>([&] { read_all(*first); }, {"checksum"}));
  EXPECT_TRUE(throws<DamagedError>([&] { read_all(*second); }, {"checksum"}));
}

TEST(Views, ViewOutsideItsStorageIsDamage) {
  const SourcePtr storage = memory_source(std::string(40, 'x'));
  for (const Shape& strides : {Shape{5, 2}, Shape{-1, 1}, Shape{INT64_MAX, 1}}) {
    EXPECT_TRUE(throws<DamagedError>([&] { strided(storage, 4, {2, 5}, strides); }, {"outside its storage"}));
  }
}

TEST(Views, PiecesAssembleIntoTheWhole) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 100; ++trial) {
    const Shape shape{static_cast<std::int64_t>(2 + random() % 9), static_cast<std::int64_t>(2 + random() % 9), 3};
    const std::string whole = random_bytes(random, 2 * element_count(shape));
    const Shape strides = contiguous_strides(shape);
    const std::int64_t rows = static_cast<std::int64_t>(random()) % shape[0];
    const std::int64_t columns = static_cast<std::int64_t>(random()) % shape[1];
    std::vector<Piece> pieces{{{0, 0, 0}, {rows, shape[1], 3}},
                              {{rows, columns, 0}, {shape[0] - rows, shape[1] - columns, 3}},
                              {{rows, 0, 0}, {shape[0] - rows, columns, 3}}};
    for (Piece& piece : pieces)
      piece.source = memory_source(
          gathered(whole, 2, piece.shape, strides, piece.start[0] * strides[0] + piece.start[1] * strides[1]));
    ASSERT_EQ(read_at_random(*assemble(pieces, 2, shape), random), whole);
  }
}

TEST(Views, HolesAndOverlapsAreDamage) {
  const auto piece = [](std::int64_t start) { return Piece{{start}, {2}, memory_source("ab")}; };
  EXPECT_TRUE(throws<DamagedError>([&] { assemble({piece(0)}, 1, {4}); }, {"hold 2 elements"}));
  EXPECT_TRUE(throws<DamagedError>([&] { assemble({piece(0), piece(1)}, 1, {4}); }, {"overlap"}));
  EXPECT_TRUE(throws<DamagedError>([&] { assemble({piece(0), piece(3)}, 1, {4}); }, {"does not fit"}));
}

TEST(Zstd, FramesGiveTheirBytesInAnyOrderAndNoOtherSize) {
  std::mt19937 random(0);
  for (const std::size_t size : {1, 5000, 300'000}) {
    const std::string first = random_bytes(random, size);
    const std::string second(size, 'x');
    const std::string frames = zstd_frame(first) + zstd_frame(second);
    EXPECT_EQ(read_at_random(*from_zstd(memory_source(frames), 2 * size), random), first + second);
    EXPECT_THROW(read_all(*from_zstd(memory_source(frames), 2 * size - 1)), DamagedError);
    EXPECT_THROW(read_all(*from_zstd(memory_source(frames), 2 * size + 1)), DamagedError);
    EXPECT_THROW(read_all(*from_zstd(memory_source(frames.substr(0, frames.size() - 1)), 2 * size)), DamagedError);
  }
}

TEST(Zstd, CompressedPiecesAreWrittenSideBySideAlsoWhenTheyAreTied) {
  std::mt19937 random(0);
  Layout layout(std::string("header"));
  std::string expected = "header";
  for (int piece = 0; piece < 4; ++piece) {
    const std::string content =
        read_all(*repeated_source(random_bytes(random, 1009), 3'000'000 + random() % 3'000'000));
    const SourcePtr source = from_zstd(memory_source(zstd_frame(content)), content.size());
    for (int copy = 0; copy < 2; ++copy) {
      layout.add(source);
      expected += content;
    }
  }
  const auto fs = file_system_on(std::make_shared<SimulatedDisk>());
  const auto file = fs->create("/out", layout.size());
  layout.write_to(*file, [](std::uint64_t) {});
  file->flush();
  file->commit(false);
  EXPECT_TRUE(fs->read("/out") == expected);
}

TEST(Crc, MatchesTheDefinitionAtAnyLengthAndSplit) {
  EXPECT_EQ(crc(Crc::kZip, bytes_of("123456789")), 0xcbf43926);
  EXPECT_EQ(masked(crc(Crc::kCastagnoli, bytes_of({"\x00\x3c\x00\x3c", 4}))), 1179709493U);
  std::mt19937 random(3);
  for (const auto& [kind, polynomial] : {std::pair(Crc::kZip, 0xedb88320U), std::pair(Crc::kCastagnoli, 0x82f63b78U)}) {
    for (int trial = 0; trial < 60; ++trial) {
      const std::string bytes = random_bytes(random, random() % 6000);
      std::uint32_t expected = ~0U;
      for (const char byte : bytes) {
        expected ^= static_cast<std::uint8_t>(byte);
        for (int bit = 0; bit < 8; ++bit) expected = (expected >> 1) ^ (expected & 1 ? polynomial : 0);
      }
      const ByteView head = bytes_of(bytes).first(random() % (bytes.size() + 1));
      const ByteView tail = bytes_of(bytes).subspan(head.size());
      ASSERT_EQ(crc(kind, tail, crc(kind, head)), ~expected);
      ASSERT_EQ(join_crcs(kind, crc(kind, head), crc(kind, tail), tail.size()), ~expected);
    }
  }
}

TEST(Checksummed, CatchesAFlippedBitWhateverWasRead) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 100; ++trial) {
    std::string bytes = random_bytes(random, 1 + random() % 40'000);
    const std::uint32_t stored = crc(Crc::kZip, bytes_of(bytes));
    const bool flipped = trial % 2 == 1;
    if (flipped) bytes[random() % bytes.size()] ^= 4;
    const SourcePtr source = checksummed(memory_source(bytes), Crc::kZip, stored);
    for (std::size_t reads = random() % 8; reads > 0; --reads) {
      const std::size_t at = random() % bytes.size();
      read_range(*source, at, random() % (bytes.size() - at + 1));
    }
    ASSERT_EQ(static_cast<bool>(throws<DamagedError>([&] { source->verify(); }, {"checksum"})), flipped) << trial;
  }
}

}  // namespace
}  // namespace tensorkeep::testing
