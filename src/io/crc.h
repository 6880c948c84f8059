#pragma once

#include <cstdint>

#include "tensorkeep/core/bytes.h"

namespace tensorkeep {

enum class Crc : std::uint8_t {
  kZip,         ///< CRC-32.
  kCastagnoli,  ///< CRC-32C.
};

/// The CRC of `bytes`, continuing from the CRC of what came before them.
std::uint32_t crc(Crc kind, ByteView bytes, std::uint32_t before = 0);

/// The CRC of two runs of bytes joined, from the CRC of each.
std::uint32_t join_crcs(Crc kind, std::uint32_t first, std::uint32_t second, std::uint64_t second_size);

/// TensorFlow stores its CRC-32Cs rotated and offset.
constexpr std::uint32_t masked(std::uint32_t crc) { return std::rotr(crc, 15) + 0xa282ead8; }
constexpr std::uint32_t unmasked(std::uint32_t stored) { return std::rotl(stored - 0xa282ead8, 15); }

}  // namespace tensorkeep
