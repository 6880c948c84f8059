#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "facts/save.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// What saves of one training have in common: all but the values.
struct Outline {
  /// For each part, a hash of the names and shapes of its weights.
  std::map<std::string, std::size_t> models;
  /// How many files there are of each name, with "#" for numbers: "rng_state_#.pth".
  std::map<std::string, std::size_t> files;
  /// Whether an optimizer is stored in a file with the weights.
  bool has_optimizer = false;

  /// Something that this has and `later` lacks, if there is any: then `later` does not take its place.
  std::optional<std::string> missing_from(const Outline& later) const;
};

/// Opens the headers of all parts. Throws as open_part() does for those that are not sharded.
Outline outline_of(FileSystem& fs, const Save& save);

/// "rng_state_#.pth" for "rng_state_12.pth".
std::string without_numbers(std::string_view name);

}  // namespace tensorkeep
