#pragma once

#include "tensorkeep/core/checkpoint.h"

// The float32 values of codes whose scales lie in other tensors. These throw DamagedError if the sizes do not fit.

namespace tensorkeep {

/// Eight-bit floats, each times the scale of its block. `block` has the tensor's rank.
SourcePtr scaled_by_block(const Tensor& codes, const Tensor& scales, const Shape& block);

/// bitsandbytes' four bits, the high ones first.
struct FourBitCodes {
  std::uint64_t count = 0;
  std::uint64_t block = 0;
  const Tensor* codes = nullptr;
  const Tensor* values = nullptr;
  const Tensor* scales = nullptr;

  /// Set if the scales are codes too, of eight bits.
  const Tensor* values_of_scales = nullptr;
  const Tensor* scales_of_scales = nullptr;
  std::uint64_t block_of_scales = 0;
  float offset_of_scales = 0;
};

SourcePtr decoded_four_bits(const FourBitCodes& stored);

/// Blocks of 16 bytes, the low bits first, each with a byte of `exponents`.
SourcePtr decoded_mxfp4(const Tensor& blocks, const Tensor& exponents);

}  // namespace tensorkeep
