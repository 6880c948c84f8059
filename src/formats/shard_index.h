#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// A Transformers index of safetensors or PyTorch shards. It is written as a part of safetensors.
Format shard_index_format();

}  // namespace tensorkeep
