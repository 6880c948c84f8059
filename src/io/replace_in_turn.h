#pragma once

#include <memory>
#include <string>
#include <vector>

#include "io/layout.h"

// Replacing several files where nothing can do that at one stroke: in a bucket, or on a disk without links.

namespace tensorkeep {

/// A file that has been written and flushed, and has no name yet.
struct StagedFile {
  std::string path;
  Layout layout;
  std::unique_ptr<OutputFile> file;
};

/// The old files of an output, in a hidden folder: those of "model.index" lie in ".model.index.tk-previous".
struct Aside {
  std::string path;
  /// The name of the file that will make the new output visible.
  std::string main_file;
};

/// Those among the `names` in `folder`.
std::vector<Aside> asides_among(const std::string& folder, const std::vector<std::string>& names);
/// Whether its replacement was interrupted, so that it is still the output.
bool is_in_force(FileSystem& fs, const Aside& aside);
void discard(FileSystem& fs, const Aside& aside);

struct Replacement {
  /// All paths lie in or below it.
  std::string folder;
  /// The last makes the others visible.
  std::vector<StagedFile> files;
  /// That last one, and those that do the same for the old output, and for the outputs within this one.
  std::vector<std::string> main_files;
  std::vector<std::string> obsolete;
  /// An earlier try has put the old files aside already.
  bool is_set_aside = false;
};

/// If only one file changes, that is the stroke. Otherwise the old files are first copied aside, and the main file goes
/// first and comes last. So no reader ever opens a mixture, and ours always find the old or the new.
void replace_in_turn(FileSystem& fs, const Replacement& replacement);

}  // namespace tensorkeep
