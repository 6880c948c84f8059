#include "ops/ggml_blocks.h"

#include <array>
#include <cmath>
#include <cstring>

#include "core/numbers.h"

namespace tensorkeep {
namespace {

using Block = const std::uint8_t*;
using DecodeBlock = void (*)(Block block, float* out);

constexpr int kLegacyBlock = 32;
constexpr int kSuperBlock = 256;

float half_at(Block bytes) {
  double value = 0;
  widen(DType::kFloat16, reinterpret_cast<const std::byte*>(bytes), 1, &value);
  return static_cast<float>(value);
}

/// Codes of `Bits` bits lie in runs of `Run` bytes: first the lowest bits of each byte of a run, then the next.
template <int Bits, int Run>
int code_at(Block codes, int index) {
  constexpr int kPerRun = Run * 8 / Bits;
  return codes[index / kPerRun * Run + index % Run] >> (index % kPerRun / Run * Bits) & ((1 << Bits) - 1);
}

float times(float scale, int code) { return scale * static_cast<float>(code); }

int five_bit_code(Block high_bits, Block low_bits, int index) {
  return code_at<1, 1>(high_bits, index) << 4 | code_at<4, 16>(low_bits, index);
}

void decode_q4_0(Block block, float* out) {
  const float scale = half_at(block);
  for (int i = 0; i < kLegacyBlock; ++i) out[i] = times(scale, code_at<4, 16>(block + 2, i) - 8);
}

void decode_q4_1(Block block, float* out) {
  const float scale = half_at(block);
  const float least = half_at(block + 2);
  for (int i = 0; i < kLegacyBlock; ++i) out[i] = times(scale, code_at<4, 16>(block + 4, i)) + least;
}

void decode_q5_0(Block block, float* out) {
  const float scale = half_at(block);
  for (int i = 0; i < kLegacyBlock; ++i) out[i] = times(scale, five_bit_code(block + 2, block + 6, i) - 16);
}

void decode_q5_1(Block block, float* out) {
  const float scale = half_at(block);
  const float least = half_at(block + 2);
  for (int i = 0; i < kLegacyBlock; ++i) out[i] = times(scale, five_bit_code(block + 4, block + 8, i)) + least;
}

void decode_q8_0(Block block, float* out) {
  const float scale = half_at(block);
  for (int i = 0; i < kLegacyBlock; ++i) out[i] = times(scale, static_cast<std::int8_t>(block[2 + i]));
}

void decode_mxfp4(Block block, float* out) {
  for (int i = 0; i < kLegacyBlock; ++i) out[i] = mxfp4_value(code_at<4, 16>(block + 1, i), block[0]);
}

void decode_q2_k(Block block, float* out) {
  const float scale = half_at(block + 80);
  const float offset = half_at(block + 82);
  for (int i = 0; i < kSuperBlock; ++i) {
    const int of_group = block[i / 16];
    out[i] = times(times(scale, of_group & 15), code_at<2, 32>(block + 16, i)) - times(offset, of_group >> 4);
  }
}

void decode_q3_k(Block block, float* out) {
  const float scale = half_at(block + 108);
  for (int i = 0; i < kSuperBlock; ++i) {
    const int of_group = (code_at<4, 8>(block + 96, i / 16) | code_at<2, 4>(block + 104, i / 16) << 4) - 32;
    const int code = (code_at<1, 32>(block, i) << 2 | code_at<2, 32>(block + 32, i)) - 4;
    out[i] = times(times(scale, of_group), code);
  }
}

/// Eight groups of 32 have a six-bit scale and offset each, in twelve bytes after two halves.
template <class CodeAt>
void decode_with_offsets(Block block, float* out, const CodeAt& code) {
  const float scale = half_at(block);
  const float offset = half_at(block + 2);
  const Block packed = block + 4;
  for (int group = 0; group < 8; ++group) {
    const auto six_bits = [&](int half) {
      if (group < 4) return packed[4 * half + group] & 63;
      return (packed[group + 4] >> 4 * half & 15) | packed[4 * half + group - 4] >> 6 << 4;
    };
    const float own_scale = times(scale, six_bits(0));
    const float own_offset = times(offset, six_bits(1));
    for (int i = 32 * group; i < 32 * (group + 1); ++i) out[i] = times(own_scale, code(i)) - own_offset;
  }
}

void decode_q4_k(Block block, float* out) {
  decode_with_offsets(block, out, [&](int i) { return code_at<4, 32>(block + 16, i); });
}

void decode_q5_k(Block block, float* out) {
  decode_with_offsets(block, out,
                      [&](int i) { return code_at<1, 32>(block + 16, i) << 4 | code_at<4, 32>(block + 48, i); });
}

void decode_q6_k(Block block, float* out) {
  const float scale = half_at(block + 208);
  for (int i = 0; i < kSuperBlock; ++i) {
    const int code = (code_at<2, 32>(block + 128, i) << 4 | code_at<4, 64>(block, i)) - 32;
    out[i] = times(times(scale, static_cast<std::int8_t>(block[192 + i / 16])), code);
  }
}

constexpr DTypeCode<DecodeBlock> kBlockDecoders[] = {
    {decode_q4_0, DType::kQ4_0}, {decode_q4_1, DType::kQ4_1},   {decode_q5_0, DType::kQ5_0},
    {decode_q5_1, DType::kQ5_1}, {decode_q8_0, DType::kQ8_0},   {decode_q2_k, DType::kQ2_K},
    {decode_q3_k, DType::kQ3_K}, {decode_q4_k, DType::kQ4_K},   {decode_q5_k, DType::kQ5_K},
    {decode_q6_k, DType::kQ6_K}, {decode_mxfp4, DType::kMXFP4},
};

/// Its elements are whole blocks of floats.
class DecodedBlocks final : public ElementSource {
 public:
  DecodedBlocks(const SourcePtr& blocks, const DTypeInfo& type, DecodeBlock decode)
      : ElementSource({blocks}, blocks->size() / type.block_bytes, type.block_elements * sizeof(float)),
        block_bytes_(type.block_bytes),
        decode_(decode) {}

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    const std::string stored = read_range(*inputs()[0], first * block_bytes_, count * block_bytes_);
    std::array<float, kSuperBlock> values{};
    for (std::size_t i = 0; i < count; ++i) {
      decode_(reinterpret_cast<Block>(stored.data()) + i * block_bytes_, values.data());
      std::memcpy(out + i * element_size(), values.data(), element_size());
    }
  }

  std::size_t block_bytes_;
  DecodeBlock decode_;
};

}  // namespace

SourcePtr decoded_blocks(const SourcePtr& blocks, DType dtype) {
  const auto decode = code_for(kBlockDecoders, dtype);
  return decode ? std::make_shared<DecodedBlocks>(blocks, info(dtype), *decode) : nullptr;
}

float mxfp4_value(unsigned code, unsigned exponent) {
  constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  constexpr int kBias = 127;
  const float magnitude = std::ldexp(kMagnitudes[code & 7], static_cast<int>(exponent) - kBias);
  return code & 8 ? -magnitude : magnitude;
}

}  // namespace tensorkeep
