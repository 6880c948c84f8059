#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/io/file_system.h"
#include "tensorkeep/io/shard.h"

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

}  // namespace tensorkeep
