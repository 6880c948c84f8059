#pragma once

#include <string>

#include "tensorkeep/facts/listing.h"

// Gives the saves of a run their scores from logs and trackers. It goes by the entries' typed facts alone.

namespace tensorkeep {

/// Adds scores from the logs that lie in the run, unless the user names one. Scores that entries already have win.
/// `given_folder` is what the user typed: `listing.folder`, or a folder above it.
/// Fills `unmatched`, `unreadable_logs` and `notes`, and `training.numbers_count_time` if a log shows that.
void add_scores_from_found_logs(FileSystem& fs, const std::string& given_folder, const RunOptions& options,
                                Listing& listing);

/// For a trainer that may save before it validates, and then stores the score of the validation before. Replaces a
/// stored score by the one that a log has for that very save, and drops one that was never that save's.
void prefer_logged_scores(FileSystem& fs, const std::string& given_folder, const RunOptions& options, Listing& listing);

/// The scores of `options.log` take the place of all others. Throws Error if it cannot be read, or has none that
/// belongs to this run.
void take_scores_from_named_log(FileSystem& fs, const RunOptions& options, Listing& listing);

}  // namespace tensorkeep
