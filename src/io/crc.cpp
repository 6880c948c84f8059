#include "io/crc.h"

#include <libdeflate.h>

#include <array>

#include "core/simd.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#endif

namespace tensorkeep {
namespace {

using std::uint32_t;
using std::uint64_t;

/// Arithmetic modulo a CRC's polynomial, bit-reflected: the top bit is x^0.
class Field {
 public:
  explicit constexpr Field(uint32_t polynomial) : polynomial_(polynomial) {
    squares_[0] = kOne >> 1;
    for (std::size_t i = 1; i < squares_.size(); ++i) squares_[i] = multiply(squares_[i - 1], squares_[i - 1]);
  }

  constexpr uint32_t multiply(uint32_t a, uint32_t b) const {
    uint32_t product = 0;
    for (; a != 0; a <<= 1) {
      product ^= b & -(a >> 31);
      b = (b >> 1) ^ (polynomial_ & -(b & 1));
    }
    return product;
  }

  /// value * x^power.
  constexpr uint32_t shift(uint32_t value, uint64_t power) const {
    for (; power != 0; power &= power - 1) value = multiply(squares_[std::countr_zero(power)], value);
    return value;
  }

  constexpr uint32_t x_to_the(uint64_t power) const { return shift(kOne, power); }

 private:
  static constexpr uint32_t kOne = 0x8000'0000;
  uint32_t polynomial_;
  std::array<uint32_t, 64> squares_{};
};

constexpr Field kZipField(0xedb8'8320);
constexpr Field kCastagnoliField(0x82f6'3b78);

uint32_t castagnoli_by_table(ByteView bytes, uint32_t state) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) table[byte] = kCastagnoliField.shift(byte, 8);
    return table;
  }();
  for (const std::byte byte : bytes) state = (state >> 8) ^ kTable[(state ^ std::to_integer<uint32_t>(byte)) & 0xff];
  return state;
}

#if defined(__x86_64__)
bool has_crc_instruction() { return simd_level() != Simd::kPortable; }

[[gnu::target("sse4.2")]] uint32_t castagnoli_words(ByteView words, uint32_t state) {
  uint64_t wide = state;
  for (std::size_t at = 0; at < words.size(); at += 8) wide = _mm_crc32_u64(wide, load<uint64_t>(&words[at]));
  return static_cast<uint32_t>(wide);
}
#elif defined(__aarch64__)
bool has_crc_instruction() { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }

[[gnu::target("+crc")]] uint32_t castagnoli_words(ByteView words, uint32_t state) {
  for (std::size_t at = 0; at < words.size(); at += 8) state = __crc32cd(state, load<uint64_t>(&words[at]));
  return state;
}
#else
bool has_crc_instruction() { return false; }

uint32_t castagnoli_words(ByteView words, uint32_t state) { return castagnoli_by_table(words, state); }
#endif

uint32_t plain_crc(Crc kind, ByteView bytes, uint32_t before) {
  if (bytes.empty()) return before;
  if (kind == Crc::kZip) return libdeflate_crc32(before, bytes.data(), bytes.size());
  const std::size_t in_words = has_crc_instruction() ? bytes.size() / 8 * 8 : 0;
  const uint32_t state = in_words ? castagnoli_words(bytes.first(in_words), ~before) : ~before;
  return ~castagnoli_by_table(bytes.subspan(in_words), state);
}

#if defined(__x86_64__)
constexpr std::size_t kFoldBytes = 256;

using Folded = std::array<std::byte, kFoldBytes>;

constexpr std::array<std::int64_t, 2> fold_factors(const Field& field) {
  return {std::int64_t{field.x_to_the(8 * kFoldBytes + 32)} << 1,
          std::int64_t{field.x_to_the(8 * kFoldBytes - 32)} << 1};
}

[[gnu::target("avx512f,vpclmulqdq")]] void fold_avx512(Folded& state, ByteView bytes, std::int64_t low,
                                                       std::int64_t high) {
  const __m512i factors = _mm512_set4_epi64(high, low, high, low);
  __m512i lanes[4];
  for (std::size_t i = 0; i < 4; ++i) lanes[i] = _mm512_loadu_si512(&state[64 * i]);
  for (std::size_t at = 0; at < bytes.size(); at += kFoldBytes) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < 4; ++i) {
      constexpr int kXorOfThree = 0x96;
      lanes[i] = _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(lanes[i], factors, 0x00),
                                           _mm512_clmulepi64_epi128(lanes[i], factors, 0x11),
                                           _mm512_loadu_si512(&bytes[at + 64 * i]), kXorOfThree);
    }
  }
  for (std::size_t i = 0; i < 4; ++i) _mm512_storeu_si512(&state[64 * i], lanes[i]);
  _mm256_zeroupper();
}

[[gnu::target("avx2,vpclmulqdq")]] void fold_avx2(Folded& state, ByteView bytes, std::int64_t low, std::int64_t high) {
  const __m256i factors = _mm256_set_epi64x(high, low, high, low);
  auto* stored = reinterpret_cast<__m256i*>(state.data());
  __m256i lanes[8];
  for (std::size_t i = 0; i < 8; ++i) lanes[i] = _mm256_loadu_si256(stored + i);
  for (std::size_t at = 0; at < bytes.size(); at += kFoldBytes) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < 8; ++i) {
      lanes[i] = _mm256_clmulepi64_epi128(lanes[i], factors, 0x00) ^ _mm256_clmulepi64_epi128(lanes[i], factors, 0x11) ^
                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(&bytes[at]) + i);
    }
  }
  for (std::size_t i = 0; i < 8; ++i) _mm256_storeu_si256(stored + i, lanes[i]);
  _mm256_zeroupper();
}

/// Folds a multiple of 256 bytes into 256 with the same CRC, by carry-less multiplication: several times as fast as
/// the CRC instruction or Debian's libdeflate.
uint32_t folded_crc(Crc kind, ByteView bytes, uint32_t before) {
  static constexpr std::array kFactors = {fold_factors(kZipField), fold_factors(kCastagnoliField)};
  const auto [low, high] = kFactors[static_cast<std::size_t>(kind)];
  auto state = load<Folded>(bytes.data());
  store(state.data(), load<uint32_t>(state.data()) ^ ~before);
  (simd_level() == Simd::kAvx512 ? fold_avx512 : fold_avx2)(state, bytes.subspan(kFoldBytes), low, high);
  return plain_crc(kind, state, ~uint32_t{0});
}
#endif

}  // namespace

uint32_t crc(Crc kind, ByteView bytes, uint32_t before) {
#if defined(__x86_64__)
  if (bytes.size() >= 4 * kFoldBytes && simd_level() != Simd::kPortable && __builtin_cpu_supports("vpclmulqdq")) {
    const std::size_t whole = bytes.size() / kFoldBytes * kFoldBytes;
    before = folded_crc(kind, bytes.first(whole), before);
    bytes = bytes.subspan(whole);
  }
#endif
  return plain_crc(kind, bytes, before);
}

uint32_t join_crcs(Crc kind, uint32_t first, uint32_t second, uint64_t second_size) {
  return (kind == Crc::kZip ? kZipField : kCastagnoliField).shift(first, 8 * second_size) ^ second;
}

}  // namespace tensorkeep
