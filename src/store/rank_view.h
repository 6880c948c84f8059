#pragma once

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/observer.h"

namespace tensorkeep {

/// The state as one of `size` ranks saved it. A rank that did not exist then gets rank 0's, but no random generators.
/// With another number of ranks than saved it, each sees all that the ranks held together.
Checkpoint as_seen_by(Checkpoint step, int rank, int size, const Observer& observer);

}  // namespace tensorkeep
