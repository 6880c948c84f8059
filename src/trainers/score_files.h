#pragma once

#include "tensorkeep/facts/listing.h"

// Small files in which home-made loops and evaluators leave a save's scores, or the name of the best.

namespace tensorkeep {

/// From "epoch_3/metrics.json", or from "epoch_3.yaml" beside "epoch_3.pt". Scores that it has already stay.
void take_scores_from_side_file(FileSystem& fs, Entry& entry);

/// Spares the save that a file such as "best.txt" or "best_checkpoint.json" names.
void follow_pointers_to_best(FileSystem& fs, Listing& listing);

}  // namespace tensorkeep
