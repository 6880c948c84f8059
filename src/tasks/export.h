#pragma once

#include <string>
#include <vector>

#include "saves/parts.h"
#include "tasks/model_folder.h"
#include "tensorkeep/tasks/save.h"

// Writing what was made from a save. Each of its files is combined, carried over, or named as left out.

namespace tensorkeep {

/// The parts that `output` gets: the one named `wanted`; else all, if it is a folder; else the one that is plainly
/// meant. Throws Error rather than export a piece of a model as if it were all.
std::vector<PartChoice> parts_for_output(const Save& save, const std::string& wanted, const std::string& output,
                                         const SaveOptions& options, const Context& context);

/// Writes the parts, and if `output` is a folder their side files, as one output. `sources` are the saves that they
/// come from, newest first. Returns the path that opens the result.
std::string write_export(std::vector<PartOutput> outputs, const std::vector<Save>& sources, const std::string& output,
                         const SaveOptions& options, const Context& context);

/// Whether a part that was saved for resuming is written beside a model's configuration, whose loader knows no
/// optimizer. It must then be the model alone.
bool makes_model_folder(const Save& save, const Part& part, const Checkpoint& checkpoint, const std::string& output,
                        const SaveOptions& options, FileSystem& fs);

/// With the format that such loaders prefer, unless another is asked for.
SaveOptions for_model_folder(SaveOptions options, const std::string& output);

}  // namespace tensorkeep
