#include <zstd.h>

#include <numeric>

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

TEST(Views, AnyStridesGiveCOrder) {
  std::mt19937 random(1);
  const std::string storage = random_bytes(random, 1 << 20);
  for (int trial = 0; trial < 300; ++trial) {
    const std::size_t width = 1 << (random() % 4);
    Shape shape(random() % 5);
    Shape strides;
    for (std::int64_t& size : shape) {
      size = static_cast<std::int64_t>(1 + random() % 7);
      strides.push_back(static_cast<std::int64_t>(random() % (random() % 2 ? 5 : 5000)));
    }
    const auto offset = static_cast<std::int64_t>(random() % 100);
    ASSERT_EQ(read_at_random(*strided(memory_source(storage), width, shape, strides, offset), random),
              gathered(storage, width, shape, strides, offset))
        << trial;
  }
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

std::string zstd_frame(const std::string& content) {
  std::string frame(ZSTD_compressBound(content.size()), '\0');
  frame.resize(ZSTD_compress(frame.data(), frame.size(), content.data(), content.size(), 1));
  return frame;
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
