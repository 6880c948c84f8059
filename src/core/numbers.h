#pragma once

#include <cstddef>
#include <cstdint>

#include "tensorkeep/core/dtype.h"
#include "tensorkeep/core/source.h"

// Loops over stored elements, which may be unaligned. Every conversion rounds once, to nearest and to even.

namespace tensorkeep {

bool is_float8(DType dtype);

/// Whether widen() takes it: booleans, integers and floats, the 8-bit ones too.
bool can_widen(DType dtype);

/// out[i] = in[i]. Exact, except for integers beyond 2^53.
void widen(DType dtype, const std::byte* in, std::size_t count, double* out);

/// sums[i] += weight * in[i], for a float dtype. With `first`, sums[i] is set instead.
void accumulate(DType dtype, const std::byte* in, std::size_t count, double weight, bool first, double* sums);

/// out[i] = in[i] / divisor, for a float dtype. Returns whether every result is finite.
bool narrow(const double* in, std::size_t count, double divisor, DType dtype, std::byte* out);

/// Whether no element is NaN or infinite. True for dtypes that have neither.
bool all_finite(DType dtype, const std::byte* in, std::size_t count);

/// The elements of `source`, converted between floats, between integers, or from integers to floats. Reading throws
/// Error, starting with `label`, if a finite value would become infinite, or an integer would change.
SourcePtr converted(SourcePtr source, DType from, DType to, std::string label);

}  // namespace tensorkeep
