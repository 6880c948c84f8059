#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// Flax's msgpack.
Format flax_format();

}  // namespace tensorkeep
