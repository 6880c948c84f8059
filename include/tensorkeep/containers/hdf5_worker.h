#pragma once

#include <string>
#include <vector>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// Where to look for `tensorkeep-h5` if it is not beside the running program or module. PATH is never searched.
/// Call it before other threads use the library. Returns true.
bool set_hdf5_worker(std::string path);

/// Returns what the worker printed. `input` becomes its standard input, and `extra` its descriptor 3.
SourcePtr run_hdf5_worker(const std::vector<std::string>& arguments, int input, int extra = -1);

}  // namespace tensorkeep
