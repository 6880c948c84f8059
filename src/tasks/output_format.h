#pragma once

#include <string>

#include "formats/format.h"
#include "tensorkeep/tasks/save.h"

// Choosing an output's format, and fitting a checkpoint to it.

namespace tensorkeep {

/// Whether the path's extension is that of a format, so that it cannot mean a folder.
bool names_a_file(const std::string& path);
/// Whether it ends in a slash, or is a folder already.
bool names_a_folder(const std::string& path, FileSystem& fs);

/// For one of our steps: the ending of the file that its trainer loads, such as Lightning's ".ckpt". Else empty.
std::string ending_for_trainer(const Checkpoint& step);

/// Fits `checkpoint` to `format`, and plans the files of which `main_file` is the one that opens. Notes what the format
/// cannot hold. Reads no tensor, and does no I/O on the output.
OutputPlan plan_checkpoint(Checkpoint& checkpoint, const Format& format, const std::string& main_file,
                           const SaveOptions& options, const Observer& observer);

}  // namespace tensorkeep
