#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// GGUF, versions 2 and 3, split or not.
Format gguf_format();

}  // namespace tensorkeep
