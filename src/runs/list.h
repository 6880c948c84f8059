#pragma once

#include <string>

#include "tensorkeep/facts/listing.h"
#include "trainers/trainers.h"

// One way to list any run: ours, by its journal, or another trainer's.

namespace tensorkeep {

/// Lists a run, and writes nothing into it. A folder that is missing, or holds no checkpoints, has no entries.
Listing list_run(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail);

/// How often a reader chooses again after that, before it gives up.
inline constexpr int kMostTriesOnLiveRun = 100;

/// Whether the trainer has removed a save, or its training state, since it was listed. A reader asks this before it
/// reports a failure, or damage.
bool was_pruned_meanwhile(FileSystem& fs, const Entry& entry);

/// Whether an error's message is about that entry, or a file of it.
bool names_entry(std::string_view message, const Entry& entry);

/// check(), for any run. Of our own steps it looks at the manifest, and at the files' sizes.
bool check_entry(FileSystem& fs, const Listing& listing, Entry& entry, Need need = Need::kModel);

}  // namespace tensorkeep
