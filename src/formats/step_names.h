#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// What the folders and files of our own steps are called.

namespace tensorkeep {

inline constexpr std::string_view kManifestName = "manifest.json";
/// An empty file, which says that the step's files of training state were removed on purpose.
inline constexpr std::string_view kStateRemovedMarker = "training-state-removed";

/// One try to save a step. Its folder is "step-000000100-7b822d21-1".
struct Attempt {
  std::int64_t step = 0;
  /// The token of the writer, and its count of attempts.
  std::string writer;
  std::int64_t number = 0;

  std::string name() const;
};

/// Nothing for a name of another form. Such a folder is never taken for a step, and never deleted.
std::optional<Attempt> parse_attempt(std::string_view name);

/// What the names of a rank's files start with: "rank-00003.".
std::string rank_file_prefix(int rank);
/// "rank-00003.model.safetensors" for the stem "model".
std::string rank_file_name(int rank, std::string_view stem);
bool is_rank_file(std::string_view name);

/// Throws Error unless a step can hold a side file under this path.
void check_side_file_name(std::string_view name);

}  // namespace tensorkeep
