#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// TensorFlow's `checkpoint` file, which says which checkpoints a run has and which is the latest.
struct StateFile {
  struct Item {
    std::string path;
    std::optional<double> time;
  };

  /// Oldest first. The last is the latest.
  std::vector<Item> items;
  std::optional<double> last_preserved;

  /// Nothing if the file is missing, or is something else of that name.
  static std::optional<StateFile> read(FileSystem& fs, const std::string& path);
  std::string to_string() const;
};

/// The prefix that a path in a state file names, without its folder.
std::string stored_name(std::string_view path);

}  // namespace tensorkeep
