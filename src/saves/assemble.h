#pragma once

#include <string>

#include "facts/save.h"
#include "tensorkeep/io/file_system.h"

// The last step of a survey: what can be told only once all of a save's files are known.

namespace tensorkeep {

/// Joins pieces into sharded parts, gives side files to the parts that they lie with, and looks for a run inside.
void assemble_parts(FileSystem& fs, Save& save);

/// Gives the files of one part to another.
void rename_part(Save& save, const std::string& from, const std::string& to);

/// Part::refusal for a model in `count` pieces, of which `example` is one.
std::string refusal_of_pieces(std::size_t count, const std::string& example,
                              std::string_view why = "nothing in them says how they join");

}  // namespace tensorkeep
