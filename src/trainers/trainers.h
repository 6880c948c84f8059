#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorkeep/facts/listing.h"

// Other trainers' directories.

namespace tensorkeep {

enum class Detail : std::uint8_t { kCheckpoints, kScores };

/// The saves that lie directly in `folder`. `given_folder` is the one that the user named, where logs may lie too.
Listing list_other_trainer(FileSystem& fs, const std::string& folder, const std::string& given_folder,
                           const RunOptions& options, Detail detail);

/// Deletes saves as their trainer would.
void remove_other_trainers_saves(FileSystem& fs, const Listing& listing, const std::vector<Entry>& saves,
                                 const RunOptions& options);

/// Such a file stands for the run that it lies in.
bool is_tensorflow_state_file(FileSystem& fs, const std::string& path);

/// Tells a save from a later one of the same name, and survives a copy, as a file's time would not.
std::uint32_t fingerprint_of(FileSystem& fs, const std::string& path);

}  // namespace tensorkeep
