#pragma once

#include "trainers/logs/digest.h"

// A score belongs to a save only if their counters are known to be the same. Saves, optimizer steps, batches and
// epochs are four units.

namespace tensorkeep {

struct Matched {
  /// For each entry of the listing.
  std::vector<Metrics> metrics;
  /// Metrics that cannot be matched for certain, and the question to ask.
  std::map<std::string, std::string> unmatched;
  /// A metric that has a row for every save, and ends with the newest. Empty if there is none.
  std::string one_to_one_metric;
};

Matched match_log(const LogDigest& log, const Listing& listing, const RunOptions& options);

/// Where the saves lie among the rows of one metric.
struct SavesInLog {
  /// The training that wrote the saves, or the log's last where that is in doubt. Null if the metric has no rows.
  const ScoreSeries* series = nullptr;
  /// What `series` is by.
  Unit unit = Unit::kStep;
  /// By the index of each entry that has a row for certain.
  std::map<std::size_t, ScoreSeries::Point> points;
};

/// By MetricId.
std::vector<SavesInLog> find_saves_in_log(const LogDigest& log, const Listing& listing, const RunOptions& options);

}  // namespace tensorkeep
