#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// npz, and npy for a single array.
Format npz_format();

/// NumPy's code for a dtype, with no byte order: "f4".
std::optional<DType> dtype_from_numpy(std::string_view code);
std::optional<std::string_view> numpy_code(DType dtype);

/// By the name that NumPy or ml_dtypes gives it: "float32", "int4".
std::optional<DType> find_ml_dtype(std::string_view name);
/// ml_dtypes gives a whole byte to an element of fewer bits.
std::size_t unpacked_size_of(DType dtype);
/// Such elements side by side, lowest bits first, as a Tensor has them. Any others stay as they are.
SourcePtr packed(const SourcePtr& elements, DType dtype);
SourcePtr unpacked(const Tensor& tensor);

/// One little-endian element of a dtype that widen() takes, as the Python number that it is.
Value number_from(DType dtype, const std::string& element);

/// An array's C-order, little-endian elements.
SourcePtr numpy_elements(SourcePtr stored, DType dtype, const Shape& shape, bool big_endian, bool fortran_order);

}  // namespace tensorkeep
