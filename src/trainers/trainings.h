#pragma once

#include <string_view>
#include <vector>

#include "trainers/run_folder.h"

// Telling the current training from others that wrote into the same folder.

namespace tensorkeep {

/// Marks entries of `listing` as leftovers, and notes `why`.
void mark_leftovers(const std::vector<Entry*>& entries, std::string_view why, Listing& listing);

/// Some trainers write the latest's name or number into a file once all ranks have saved it. Returns whether one did.
bool follow_tracker(const RunFolder& folder, Listing& listing);

/// Raises a doubt if the trainer's "last.pt", written at `time`, is a save with a lower number than `newest`.
void question_if_last_is_behind(const std::string& alias, std::int64_t step, double time, const Entry& newest,
                                Listing& listing);
/// The same for links such as "latest.pt".
void question_links_to_last(const RunFolder& folder, Listing& listing);

/// Where a save with a low number was written after one with a higher number, a training may have begun again. If the
/// times show two trainings plainly, the earlier is set aside. If they may as well come from a copy, that is a doubt.
void separate_trainings_by_time(FileSystem& fs, Listing& listing);

}  // namespace tensorkeep
