#pragma once

#include <optional>
#include <string>
#include <vector>

#include "trainers/run_folder.h"

namespace tensorkeep {

/// "net_cosine_sched_epoch3.pt" may be a model. Asks the newest that opens; nothing if none does.
std::optional<bool> hold_weights(FileSystem& fs, std::vector<Entry> files);

/// Makes "optimizer_8.pt" a companion of "net_8.pt", if such files keep pace with the saves of `series`, are named for
/// no other model, and hold no weights. If they are fewer, it spares the last save that has one.
void add_state_files(const RunFolder& folder, const SeriesMap::value_type& series, std::vector<Entry>& entries);

}  // namespace tensorkeep
