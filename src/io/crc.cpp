#include "io/crc.h"

#include <zlib.h>

#include <array>

#include "core/simd.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_acle.h>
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
bool has_instruction_for(Crc kind) { return kind == Crc::kCastagnoli && simd_level() != Simd::kPortable; }

[[gnu::target("sse4.2")]] uint32_t crc_of_words(Crc /*kind*/, ByteView words, uint32_t state) {
  uint64_t wide = state;
  for (std::size_t at = 0; at < words.size(); at += 8) wide = _mm_crc32_u64(wide, load<uint64_t>(&words[at]));
  return static_cast<uint32_t>(wide);
}
#elif defined(__aarch64__)
bool has_instruction_for(Crc /*kind*/) { return simd_level() != Simd::kPortable; }

[[gnu::target("+crc")]] uint32_t with_word(Crc kind, uint32_t state, const std::byte* word) {
  return kind == Crc::kZip ? __crc32d(state, load<uint64_t>(word)) : __crc32cd(state, load<uint64_t>(word));
}

/// The instruction can start anew before its last result is ready, so three thirds are taken side by side.
[[gnu::target("+crc")]] uint32_t crc_of_words(Crc kind, ByteView words, uint32_t state) {
  constexpr std::size_t kWorthJoining = 4096;
  const std::size_t third = words.size() < kWorthJoining ? 0 : words.size() / 24 * 8;
  std::array<uint32_t, 2> later{};
  for (std::size_t at = 0; at < third; at += 8) {
    state = with_word(kind, state, &words[at]);
    later[0] = with_word(kind, later[0], &words[third + at]);
    later[1] = with_word(kind, later[1], &words[2 * third + at]);
  }
  for (const uint32_t next : later) state = join_crcs(kind, state, next, third);
  for (std::size_t at = 3 * third; at < words.size(); at += 8) state = with_word(kind, state, &words[at]);
  return state;
}
#else
bool has_instruction_for(Crc /*kind*/) { return false; }

uint32_t crc_of_words(Crc /*kind*/, ByteView /*words*/, uint32_t state) { return state; }
#endif

uint32_t plain_crc(Crc kind, ByteView bytes, uint32_t before) {
  const std::size_t in_words = has_instruction_for(kind) ? bytes.size() / 8 * 8 : 0;
  if (in_words > 0) before = ~crc_of_words(kind, bytes.first(in_words), ~before);
  bytes = bytes.subspan(in_words);
  if (bytes.empty()) return before;
  if (kind == Crc::kCastagnoli) return ~castagnoli_by_table(bytes, ~before);
  return static_cast<uint32_t>(crc32_z(before, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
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

[[gnu::target("avx2,pclmul")]] void fold_narrowly(Folded& state, ByteView bytes, std::int64_t low, std::int64_t high) {
  const __m128i factors = _mm_set_epi64x(high, low);
  auto* stored = reinterpret_cast<__m128i*>(state.data());
  __m128i lanes[16];
  for (std::size_t i = 0; i < 16; ++i) lanes[i] = _mm_loadu_si128(stored + i);
  for (std::size_t at = 0; at < bytes.size(); at += kFoldBytes) {
#pragma GCC unroll 16
    for (std::size_t i = 0; i < 16; ++i) {
      lanes[i] = _mm_clmulepi64_si128(lanes[i], factors, 0x00) ^ _mm_clmulepi64_si128(lanes[i], factors, 0x11) ^
                 _mm_loadu_si128(reinterpret_cast<const __m128i*>(&bytes[at]) + i);
    }
  }
  for (std::size_t i = 0; i < 16; ++i) _mm_storeu_si128(stored + i, lanes[i]);
}

auto widest_fold() {
  if (!__builtin_cpu_supports("vpclmulqdq")) return fold_narrowly;
  return simd_level() == Simd::kAvx512 ? fold_avx512 : fold_avx2;
}

/// Folds a multiple of 256 bytes into 256 with the same CRC, by carry-less multiplication: several times as fast as
/// the CRC instruction or zlib.
uint32_t folded_crc(Crc kind, ByteView bytes, uint32_t before) {
  static constexpr std::array kFactors = {fold_factors(kZipField), fold_factors(kCastagnoliField)};
  const auto [low, high] = kFactors[static_cast<std::size_t>(kind)];
  auto state = load<Folded>(bytes.data());
  store(state.data(), load<uint32_t>(state.data()) ^ ~before);
  widest_fold()(state, bytes.subspan(kFoldBytes), low, high);
  return plain_crc(kind, state, ~uint32_t{0});
}
#endif

}  // namespace

uint32_t crc(Crc kind, ByteView bytes, uint32_t before) {
#if defined(__x86_64__)
  if (bytes.size() >= 4 * kFoldBytes && simd_level() != Simd::kPortable && __builtin_cpu_supports("pclmul")) {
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
