#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensorkeep {

// clang-format off
enum class DType : std::uint8_t {
  kBool, kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32, kUInt64,
  kFloat16, kBFloat16, kFloat32, kFloat64, kComplex32, kComplex64, kComplex128,
  kString, kVariant,
  kFloat8E4M3FN, kFloat8E5M2, kFloat8E4M3FNUZ, kFloat8E5M2FNUZ, kFloat8E8M0FNU,
  kFloat8E3M4, kFloat8E4M3, kFloat8E4M3B11FNUZ,
  kFloat4E2M1FN, kFloat6E2M3FN, kFloat6E3M2FN, kInt4, kUInt4,
  kQInt8, kQUInt8, kQInt16, kQUInt16, kQInt32,
  kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ8_1, kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K, kQ8_K,
  kIQ2_XXS, kIQ2_XS, kIQ3_XXS, kIQ1_S, kIQ4_NL, kIQ3_S, kIQ2_S, kIQ4_XS, kIQ1_M, kTQ1_0, kTQ2_0, kMXFP4, kNVFP4, kQ1_0,
  kInt2, kUInt2, kQUInt4x2, kQUInt2x4,
  kBits8, kBits16, kBits1x8, kBits2x4, kBits4x2,
};
// clang-format on

enum class DTypeKind : std::uint8_t {
  kBool,
  kSigned,
  kUnsigned,
  kFloat,  ///< 16 bits or more: the types that we do maths on.
  kComplex,
  kText,       ///< Elements of varying length: string and variant.
  kQuantised,  ///< Means nothing without scales, or is too coarse for maths. Listed and copied only.
};

struct DTypeInfo {
  DType dtype;
  std::string_view name;  ///< NumPy's spelling, or ggml's in lower case.
  DTypeKind kind;
  std::uint32_t block_bytes;
  std::uint32_t block_elements = 1;  ///< More than 1 where elements are packed.
};

const DTypeInfo& info(DType dtype);
inline std::string_view name_of(DType dtype) { return info(dtype).name; }
inline DTypeKind kind_of(DType dtype) { return info(dtype).kind; }
/// Bytes per element, or per block of a packed type. 0 for text.
inline std::uint32_t size_of(DType dtype) { return info(dtype).block_bytes; }
inline bool is_float(DType dtype) { return kind_of(dtype) == DTypeKind::kFloat; }
inline bool is_text(DType dtype) { return kind_of(dtype) == DTypeKind::kText; }
inline bool is_integer(DType dtype) { return kind_of(dtype) <= DTypeKind::kUnsigned; }
/// The type of a complex number's parts; any other type itself.
DType component_of(DType dtype);

std::optional<DType> find_dtype(std::string_view name);
/// Like find_dtype(), but takes what users type ("fp16", "BF16", "half"), and throws Error.
DType parse_dtype(std::string_view name);

/// One row of a format's table of type codes.
template <class Code>
struct DTypeCode {
  Code code;
  DType dtype;
};

template <class Table, class Code>
std::optional<DType> dtype_for(const Table& table, const Code& code) {
  for (const auto& row : table) {
    if (row.code == code) return row.dtype;
  }
  return std::nullopt;
}

template <class Table>
auto code_for(const Table& table, DType dtype) -> std::optional<decltype(std::begin(table)->code)> {
  for (const auto& row : table) {
    if (row.dtype == dtype) return row.code;
  }
  return std::nullopt;
}

using Shape = std::vector<std::int64_t>;

/// Throws DamagedError for a negative dimension, or a rank or size that no tensor has.
std::uint64_t element_count(const Shape& shape);
std::uint64_t byte_size(DType dtype, const Shape& shape);
/// C-order strides, in elements.
Shape contiguous_strides(const Shape& shape);
/// "[2, 3]".
std::string to_string(const Shape& shape);

}  // namespace tensorkeep
