#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/io/file_system.h"

// An output has a hidden name until it is whole. The name says which process writes it, so that what a dead process
// has left can be told from work in progress: ".model.pt.9f3a01bc-4711-7b822d21.tk-partial".

namespace tensorkeep {

bool is_temporary_name(std::string_view name);
std::string temporary_path_for(std::string_view path);

/// Those of a folder's `names` that nobody is writing any more. A process on another machine, or in another container,
/// cannot be asked: it is taken for dead once all that it has there has lain untouched for long.
std::vector<std::string> abandoned_partials(FileSystem& fs, const std::string& folder,
                                            const std::vector<std::string>& names);

}  // namespace tensorkeep
