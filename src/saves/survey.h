#pragma once

#include <set>
#include <string>
#include <vector>

#include "facts/save.h"
#include "tensorkeep/io/file_system.h"

// Works out what each file of a save is. Formats claim theirs first; then names suggest, and headers decide.
// Damage does not stop a survey: it shows when a part is opened.

namespace tensorkeep {

/// A folder with all in it, a file, or a TensorFlow prefix. Throws IoError if there is no such thing.
/// `companions` are names beside a file that belong to the same save.
Save survey(FileSystem& fs, const std::string& path, const std::vector<std::string>& companions = {});

/// The model that lies in a run's own folder, as a trainer leaves it at the end. `saves` are the run's names there.
Save survey_beside_run(FileSystem& fs, const std::string& folder, const std::set<std::string>& saves);

/// Whether it has trained numbers, and not only an optimizer's moments or counters.
bool holds_weights(const Checkpoint& checkpoint);

/// When a folder's training state, or else its weights, were written. Other files that are added do not change that.
/// 0 if it has none. Opens nothing.
double time_of_weights(FileSystem& fs, const std::string& folder);

/// Whether there is anything named like weights in a folder, or just below it. Opens nothing.
bool may_hold_weights(FileSystem& fs, const std::string& folder);

/// Opens it only when it is read. If the save records its checksum, verify() checks that.
SourcePtr open_side_file(FileSystem& fs, const std::string& path, const SaveFile& file);

}  // namespace tensorkeep
