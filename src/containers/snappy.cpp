#include "containers/snappy.h"

#include "io/cursor.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A copy of three bytes gives 64 at the most.
constexpr std::uint64_t kSnappyBestRatio = 22;

std::uint64_t take_little_endian(Cursor& in, std::size_t size) {
  std::uint64_t number = 0;
  std::memcpy(&number, in.take(size).data(), size);
  return number;
}

}  // namespace

std::string from_snappy(std::string_view block) {
  Cursor in(borrowed_source(bytes_of(block)));
  const std::uint64_t size = in.varint();
  if (size > kSnappyBestRatio * block.size()) damaged("{} compressed bytes cannot hold {} bytes", block.size(), size);
  std::string out;
  out.reserve(size);
  while (!in.at_end() && out.size() <= size) {
    const auto tag = in.number<std::uint8_t>();
    const std::uint64_t kind = tag % 4;
    const std::uint64_t rest = tag / 4;
    if (kind == 0) {
      out += in.take(1 + (rest < 60 ? rest : take_little_endian(in, rest - 59)));
      continue;
    }
    const std::uint64_t length = kind == 1 ? 4 + rest % 8 : 1 + rest;
    const std::uint64_t back =
        kind == 1 ? rest / 8 * 256 + take_little_endian(in, 1) : take_little_endian(in, kind == 2 ? 2 : 4);
    if (back == 0 || back > out.size()) damaged("the compressed data copies from before its start");
    // Byte by byte, as a copy may run on into what it writes.
    for (std::uint64_t i = 0; i < length; ++i) out.push_back(out[out.size() - back]);
  }
  if (out.size() != size) damaged("the compressed data does not hold the {} bytes that it states", size);
  return out;
}

}  // namespace tensorkeep
