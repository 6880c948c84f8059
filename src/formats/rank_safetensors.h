#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// What PyTorch's HuggingFaceStorageWriter leaves before it consolidates: each rank's pieces, in safetensors files that
/// say where those start. Any one file opens them all.
Format rank_safetensors_format();

}  // namespace tensorkeep
