#pragma once

#include <optional>
#include <set>
#include <string>

#include "tensorkeep/core/value.h"
#include "tensorkeep/runs/choose.h"
#include "tensorkeep/runs/repair.h"
#include "tensorkeep/tasks/sweep.h"

namespace tensorkeep {

/// An entry as a map, for JSON.
Value to_value(const Entry& entry);
Value to_value(const Repair& repair, bool was_applied);

/// What to mark a run's best by. Nothing if that was left open and is unclear: a history is worth showing even so.
std::optional<Ranking> ranking_if_clear(const Listing& listing, const Criterion& criterion);

/// The metrics to show, up to `most`: the one that ranks, then the others that can be trusted.
std::vector<std::string> leading_metrics(const Listing& listing, const std::optional<Ranking>& ranking,
                                         std::size_t most);

/// The index of the best complete entry.
std::optional<std::size_t> best_index(const Listing& listing, const std::optional<Ranking>& ranking);

struct RankedRun {
  Listing listing;
  std::optional<Ranking> ranking;
};

struct SweepHistory {
  std::vector<RankedRun> runs;
  /// The path of the best checkpoint of all, and what it is best by. Empty if that is not clear.
  std::string best;
  std::optional<Ranking> ranking;

  /// leading_metrics() of all the runs.
  std::vector<std::string> metrics(std::size_t most) const;
};

SweepHistory history_of(Sweep& sweep, const Criterion& criterion);

/// "2026-01-31 14:05:09", or empty for 0.
std::string utc_time(double unix_seconds);

/// What several entries take together, where a file that they share counts once.
struct DiskUsage {
  std::uint64_t bytes = 0;
  std::set<std::string> files;

  void add(const FileInfo& file);
};

std::vector<FileInfo> files_of(FileSystem& fs, const Entry& entry);

/// The size of an entry's files. They are added to `usage`, if that is given.
std::uint64_t stored_size(FileSystem& fs, const Entry& entry, DiskUsage* usage = nullptr);

}  // namespace tensorkeep
