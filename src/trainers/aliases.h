#pragma once

#include <vector>

#include "tensorkeep/facts/listing.h"

// Files such as "best.pt" and "last.pt", whose names do not say when they were saved.

namespace tensorkeep {

/// Gives an entry the step, and the epoch, that its file records. Returns whether it records a step.
bool take_recorded_step(FileSystem& fs, Entry& entry);

/// Adds those of `aliases` whose place in the run can be told, and notes the others that matter.
/// `steps_are_recorded` says that the entries have the steps that their files record, not the numbers in their names.
void place_aliases(FileSystem& fs, std::vector<Entry> aliases, bool steps_are_recorded, Listing& listing);

/// Inserts it before the others of its step, so that a lasting name is the one that is chosen.
void insert_alias(Entry alias, Listing& listing);

}  // namespace tensorkeep
