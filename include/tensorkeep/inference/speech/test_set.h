#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

struct Clip {
  std::string path;
  std::optional<std::string> reference;
  std::string speaker = "global";
};

/// Whether a name is a manifest's, rather than a recording's.
bool is_manifest(const std::string& path);

/// Every row of Athena's or DeepSpeech's table of recordings. A relative path is looked for beside the manifest, and
/// then in the working directory.
std::vector<Clip> read_manifest(FileSystem& fs, const std::string& path);

/// Takes the rows whose number, divided by `count`, leaves `index`.
struct Shard {
  std::size_t index = 0;
  std::size_t count = 1;

  /// From "R/N"; or, for "auto", from the variables that torchrun, MPI, Horovod or srun set. Empty is all rows.
  static Shard parse(const std::string& spelled);
  /// Whether a launcher gave this very process its rank. An evaluator that only inherits its trainer's has no fellows.
  static bool is_one_of_many();
};

}  // namespace tensorkeep
