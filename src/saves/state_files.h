#pragma once

#include <string>
#include <vector>

#include "facts/save.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// The files that a save can lose and still be its whole model: those that are named as training state, and whose
/// content was seen to hold no weights. An index comes before the files that are read through it.
std::vector<std::string> removable_state_files(FileSystem& fs, const Save& save);

}  // namespace tensorkeep
