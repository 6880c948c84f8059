#pragma once

#include <cstdint>
#include <optional>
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

struct SteadyGrowth {
  std::uint64_t bytes_an_epoch = 0;
  /// The index of the last sample that gained half as much or more. What grew in its epoch is the likely cause.
  std::size_t sample = 0;
};

/// Nothing unless memory has been growing, by enough to matter, up to the last samples. It need not grow in each epoch.
std::optional<SteadyGrowth> steady_growth(const std::vector<std::uint64_t>& resident);

}  // namespace tensorkeep
