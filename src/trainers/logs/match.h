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

}  // namespace tensorkeep
