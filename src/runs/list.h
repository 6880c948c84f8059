#pragma once

#include <string>

#include "tensorkeep/facts/listing.h"
#include "trainers/trainers.h"

// One way to list any run: ours, by its journal, or another trainer's.

namespace tensorkeep {

/// Lists a run, and writes nothing into it. A folder that is missing, or holds no checkpoints, has no entries.
Listing list_run(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail);

}  // namespace tensorkeep
