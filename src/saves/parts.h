#pragma once

#include <string>

#include "facts/save.h"
#include "tensorkeep/io/file_system.h"

// Choosing among the parts of a save, and opening one.

namespace tensorkeep {

/// Reads its headers. Throws DamagedError if it is not whole, and Error if it cannot be opened as one model.
Checkpoint open_part(FileSystem& fs, const Save& save, const Part& part);

/// The tensors of all parts that open, for comparing. Where there are several, each name starts with its part's.
Checkpoint open_all_parts(FileSystem& fs, const Save& save);

enum class Purpose : std::uint8_t {
  kLook,    ///< The folder's main model will do, if the others are named.
  kExport,  ///< The result will be taken for the whole model.
};

struct PartChoice {
  const Part* part = nullptr;
  /// The name that was asked for, if it is none of the save's parts: then it is meant inside the file.
  std::string inner_part;
};

/// The part named `wanted`, or with no name the one that is plainly meant. Notes the parts that it passes over.
/// Throws Error, asking for --part, if it would have to guess, and DamagedError if there are no weights.
PartChoice choose_part(const Save& save, const std::string& wanted, Purpose purpose, const Observer& observer);

}  // namespace tensorkeep
