#include "tensorkeep/core/dtype.h"

#include <algorithm>

#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using D = DType;
using K = DTypeKind;

// In the order of the enumeration.
constexpr DTypeInfo kInfo[] = {
    {D::kBool, "bool", K::kBool, 1},
    {D::kInt8, "int8", K::kSigned, 1},
    {D::kInt16, "int16", K::kSigned, 2},
    {D::kInt32, "int32", K::kSigned, 4},
    {D::kInt64, "int64", K::kSigned, 8},
    {D::kUInt8, "uint8", K::kUnsigned, 1},
    {D::kUInt16, "uint16", K::kUnsigned, 2},
    {D::kUInt32, "uint32", K::kUnsigned, 4},
    {D::kUInt64, "uint64", K::kUnsigned, 8},
    {D::kFloat16, "float16", K::kFloat, 2},
    {D::kBFloat16, "bfloat16", K::kFloat, 2},
    {D::kFloat32, "float32", K::kFloat, 4},
    {D::kFloat64, "float64", K::kFloat, 8},
    {D::kComplex32, "complex32", K::kComplex, 4},
    {D::kComplex64, "complex64", K::kComplex, 8},
    {D::kComplex128, "complex128", K::kComplex, 16},
    {D::kString, "string", K::kText, 0},
    {D::kVariant, "variant", K::kText, 0},
    {D::kFloat8E4M3FN, "float8_e4m3fn", K::kQuantised, 1},
    {D::kFloat8E5M2, "float8_e5m2", K::kQuantised, 1},
    {D::kFloat8E4M3FNUZ, "float8_e4m3fnuz", K::kQuantised, 1},
    {D::kFloat8E5M2FNUZ, "float8_e5m2fnuz", K::kQuantised, 1},
    {D::kFloat8E8M0FNU, "float8_e8m0fnu", K::kQuantised, 1},
    {D::kFloat8E3M4, "float8_e3m4", K::kQuantised, 1},
    {D::kFloat8E4M3, "float8_e4m3", K::kQuantised, 1},
    {D::kFloat8E4M3B11FNUZ, "float8_e4m3b11fnuz", K::kQuantised, 1},
    {D::kFloat4E2M1FN, "float4_e2m1fn", K::kQuantised, 1, 2},
    {D::kFloat6E2M3FN, "float6_e2m3fn", K::kQuantised, 3, 4},
    {D::kFloat6E3M2FN, "float6_e3m2fn", K::kQuantised, 3, 4},
    {D::kInt4, "int4", K::kQuantised, 1, 2},
    {D::kUInt4, "uint4", K::kQuantised, 1, 2},
    {D::kQInt8, "qint8", K::kQuantised, 1},
    {D::kQUInt8, "quint8", K::kQuantised, 1},
    {D::kQInt16, "qint16", K::kQuantised, 2},
    {D::kQUInt16, "quint16", K::kQuantised, 2},
    {D::kQInt32, "qint32", K::kQuantised, 4},
    {D::kQ4_0, "q4_0", K::kQuantised, 18, 32},
    {D::kQ4_1, "q4_1", K::kQuantised, 20, 32},
    {D::kQ5_0, "q5_0", K::kQuantised, 22, 32},
    {D::kQ5_1, "q5_1", K::kQuantised, 24, 32},
    {D::kQ8_0, "q8_0", K::kQuantised, 34, 32},
    {D::kQ8_1, "q8_1", K::kQuantised, 36, 32},
    {D::kQ2_K, "q2_k", K::kQuantised, 84, 256},
    {D::kQ3_K, "q3_k", K::kQuantised, 110, 256},
    {D::kQ4_K, "q4_k", K::kQuantised, 144, 256},
    {D::kQ5_K, "q5_k", K::kQuantised, 176, 256},
    {D::kQ6_K, "q6_k", K::kQuantised, 210, 256},
    {D::kQ8_K, "q8_k", K::kQuantised, 292, 256},
    {D::kIQ2_XXS, "iq2_xxs", K::kQuantised, 66, 256},
    {D::kIQ2_XS, "iq2_xs", K::kQuantised, 74, 256},
    {D::kIQ3_XXS, "iq3_xxs", K::kQuantised, 98, 256},
    {D::kIQ1_S, "iq1_s", K::kQuantised, 50, 256},
    {D::kIQ4_NL, "iq4_nl", K::kQuantised, 18, 32},
    {D::kIQ3_S, "iq3_s", K::kQuantised, 110, 256},
    {D::kIQ2_S, "iq2_s", K::kQuantised, 82, 256},
    {D::kIQ4_XS, "iq4_xs", K::kQuantised, 136, 256},
    {D::kIQ1_M, "iq1_m", K::kQuantised, 56, 256},
    {D::kTQ1_0, "tq1_0", K::kQuantised, 54, 256},
    {D::kTQ2_0, "tq2_0", K::kQuantised, 66, 256},
    {D::kMXFP4, "mxfp4", K::kQuantised, 17, 32},
    {D::kNVFP4, "nvfp4", K::kQuantised, 36, 64},
    {D::kQ1_0, "q1_0", K::kQuantised, 18, 128},
    {D::kInt2, "int2", K::kQuantised, 1, 4},
    {D::kUInt2, "uint2", K::kQuantised, 1, 4},
    {D::kQUInt4x2, "quint4x2", K::kQuantised, 1, 2},
    {D::kQUInt2x4, "quint2x4", K::kQuantised, 1, 4},
    {D::kBits8, "bits8", K::kQuantised, 1},
    {D::kBits16, "bits16", K::kQuantised, 2},
    {D::kBits1x8, "bits1x8", K::kQuantised, 1},
    {D::kBits2x4, "bits2x4", K::kQuantised, 1},
    {D::kBits4x2, "bits4x2", K::kQuantised, 1},
};
static_assert(std::ranges::all_of(kInfo,
                                  [](const DTypeInfo& row) { return &row - kInfo == static_cast<int>(row.dtype); }));

constexpr DTypeCode<std::string_view> kNicknames[] = {
    {"half", D::kFloat16},  {"fp16", D::kFloat16}, {"f16", D::kFloat16}, {"bf16", D::kBFloat16},
    {"float", D::kFloat32}, {"fp32", D::kFloat32}, {"f32", D::kFloat32}, {"double", D::kFloat64},
    {"fp64", D::kFloat64},  {"f64", D::kFloat64},
};

}  // namespace

const DTypeInfo& info(DType dtype) { return kInfo[static_cast<std::size_t>(dtype)]; }

DType component_of(DType dtype) {
  switch (dtype) {
    case D::kComplex32: return D::kFloat16;
    case D::kComplex64: return D::kFloat32;
    case D::kComplex128: return D::kFloat64;
    default: return dtype;
  }
}

std::optional<DType> find_dtype(std::string_view name) {
  const auto* row = std::ranges::find(kInfo, name, &DTypeInfo::name);
  return row == std::end(kInfo) ? std::nullopt : std::optional(row->dtype);
}

DType parse_dtype(std::string_view name) {
  const std::string spelled = lower(name);
  if (const auto dtype = find_dtype(spelled)) return *dtype;
  if (const auto dtype = dtype_for(kNicknames, spelled)) return *dtype;
  fail("unknown dtype {}\n  hint: the usual ones are float32, float16 and bfloat16", quote(name));
}

std::uint64_t element_count(const Shape& shape) {
  if (shape.size() > limits::kRank) damaged("a shape has {} dimensions; the limit is {}", shape.size(), limits::kRank);
  // Zeros are left out of the product, so that the strides of an empty tensor cannot overflow either.
  std::uint64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count) ||
        count > limits::kElements) {
      damaged("impossible shape {}", to_string(shape));
    }
  }
  return std::ranges::count(shape, 0) ? 0 : count;
}

std::uint64_t byte_size(DType dtype, const Shape& shape) {
  const DTypeInfo& type = info(dtype);
  return (element_count(shape) + type.block_elements - 1) / type.block_elements * type.block_bytes;
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i)
    strides[i - 2] = strides[i - 1] * std::max<std::int64_t>(shape[i - 1], 1);
  return strides;
}

std::string to_string(const Shape& shape) {
  std::string result = "[";
  for (std::size_t i = 0; i < shape.size(); ++i) result += (i ? ", " : "") + std::to_string(shape[i]);
  return result + "]";
}

}  // namespace tensorkeep
