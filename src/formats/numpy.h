#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// npz, and npy for a single array.
Format npz_format();

/// NumPy's code for a dtype, with no byte order: "f4".
std::optional<DType> dtype_from_numpy(std::string_view code);
std::optional<std::string_view> numpy_code(DType dtype);

/// An array's C-order, little-endian elements.
SourcePtr numpy_elements(SourcePtr stored, DType dtype, const Shape& shape, bool big_endian, bool fortran_order);

}  // namespace tensorkeep
