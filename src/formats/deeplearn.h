#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// deeplearn.js dumps: manifest.json, and one raw float32 file per tensor.
Format deeplearn_format();

}  // namespace tensorkeep
