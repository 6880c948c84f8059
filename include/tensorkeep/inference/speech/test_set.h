#pragma once

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/inference/networks/runtime.h"
#include "tensorkeep/io/file_system.h"
#include "tensorkeep/io/shard.h"

namespace tensorkeep {

struct Clip {
  std::string path;
  std::optional<std::string> reference;
  std::string speaker = "global";
  /// What its manifest calls it, if not by its path.
  std::string id;
  /// The part of the recording that is meant, in seconds.
  double start = 0;
  double end = std::numeric_limits<double>::infinity();
  /// For samples that are in no file: gives them at any rate. `own_rate` is theirs.
  std::function<AudioStream(int rate)> open;
  int own_rate = 0;

  bool is_part() const { return start > 0 || end < std::numeric_limits<double>::infinity(); }
};

/// Whether a name is a manifest's, rather than a recording's.
bool is_manifest(const std::string& path);

/// Every row of a table of recordings, of JSON Lines, or of Kaldi's wav.scp with the files beside it; or all that a
/// folder holds. A relative path is looked for beside the manifest, and then in the working directory.
std::vector<Clip> read_manifest(FileSystem& fs, const std::string& path);

/// For a table that names segments, as Athena's for GigaSpeech does: gives each row its recording and its times, from
/// Kaldi's two files.
void find_segments(std::vector<Clip>& clips, FileSystem& fs, const std::string& wav_scp, const std::string& segments);

}  // namespace tensorkeep
