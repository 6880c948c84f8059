#pragma once

#include "facts/save.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// Puts together each part whose pieces say how they join. Of the others, it records what they lack or why they do not.
void join_pieces_by_content(FileSystem& fs, Save& save);

/// Flax's "params" and "batch_stats", and a moving average of the first, may be saved apart. They open as one tree.
void join_collections(FileSystem& fs, Save& save);

}  // namespace tensorkeep
