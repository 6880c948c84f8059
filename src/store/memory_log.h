#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// A training process's memory at the end of an epoch.
struct MemorySample {
  std::int64_t epoch = 0;
  std::uint64_t resident = 0;
  std::uint64_t peak = 0;
  /// What grew, for people.
  std::string growth;
};

/// Keeps samples in a journal of their own within the run.
void record_memory(FileSystem& fs, const std::string& folder, const MemorySample& sample);
std::vector<MemorySample> read_memory(FileSystem& fs, const std::string& folder);

/// The bytes gained per epoch if the last few samples each gained, by enough to matter; else 0.
std::uint64_t steady_growth(const std::vector<std::uint64_t>& resident);

}  // namespace tensorkeep
