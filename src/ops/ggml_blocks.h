#pragma once

#include "tensorkeep/core/dtype.h"
#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// The float32 values of llama.cpp's blocks: its legacy and K types, and MXFP4. Null for any other dtype.
SourcePtr decoded_blocks(const SourcePtr& blocks, DType dtype);

/// What a four-bit float stands for, given the eight-bit exponent that its block shares.
float mxfp4_value(unsigned code, unsigned exponent);

}  // namespace tensorkeep
