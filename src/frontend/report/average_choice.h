#pragma once

#include <string>
#include <vector>

#include "tensorkeep/facts/listing.h"

namespace tensorkeep {

struct RunFacts;

inline constexpr std::size_t kSavesAveraged = 5;

/// The average that the page proposes.
struct AverageChoice {
  bool is_by_score = false;
  std::vector<Entry> entries;
  /// --best or --last would choose others, such as saves whose damage only the report has found.
  bool must_be_named = false;
  /// The output's: "/" for a folder, or such as ".ckpt".
  std::string ending = "/";
};

/// Up to five saves: the best, as far as they score nearly as well as the first; or without scores the last. None is
/// from after the training diverged. `by_headers` is the run as other commands see it.
AverageChoice choose_average(const RunFacts& run, Listing by_headers, const Context& context);

/// Whether a score is near enough to the run's best for the two to be worth averaging. The run has a ranking.
bool is_near_best(const RunFacts& run, double score);

}  // namespace tensorkeep
