#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "facts/save.h"
#include "tensorkeep/io/file_system.h"

// Reading all of a save, to see whether it is sound. Only proof is damage: what we cannot judge is said to be that.

namespace tensorkeep {

struct Examination {
  /// For the user.
  std::vector<std::string> damage;
  std::vector<std::string> not_finite;
  /// Weights that were saved without their values.
  std::vector<std::string> empty;
  /// Why a model could not be read at all.
  std::vector<std::string> unreadable;
  std::vector<std::string> warnings;
  /// What could not be checked, though it was read.
  std::vector<std::string> unchecked;
  /// The files that were read, but that are in no form that we can judge.
  std::vector<std::string> unjudged_files;

  bool weights_have_nan = false;
  bool optimizer_has_nan = false;
  std::size_t files = 0;
  std::size_t tensors = 0;
  std::uint64_t bytes = 0;
};

/// Reads every file. Throws only if the storage fails.
Examination examine(const Save& save, const Context& context);

/// The save without its other parts; all of it for no name. A part inside a file is read with all of that file.
Save only_part(Save save, const std::string& name);

/// Whether a file of training state is in a form that we can judge, damaged or not.
bool is_in_known_form(FileSystem& fs, const Save& save, const SaveFile& file);

/// Reads the headers of the files of training state. Throws DamagedError if one is cut short.
void check_state_headers(FileSystem& fs, const Save& save);
/// The same for the pieces of a part that cannot be opened as one model. Returns the headers of the first, if we read
/// them.
std::optional<Checkpoint> check_piece_headers(FileSystem& fs, const Save& save, const Part& part);

}  // namespace tensorkeep
