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

/// The last part of a path, from whichever system. Stored paths go stale when a run moves, so only this is trusted.
std::string stored_name(std::string_view path);
/// The last part of a path from any system.
std::string file_name_of(std::string_view path);

}  // namespace tensorkeep
