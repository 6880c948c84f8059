#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// ONNX models, whose tensors are their initializers.
Format onnx_format();

}  // namespace tensorkeep
