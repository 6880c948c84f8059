#pragma once

#include "tensorkeep/search/attention.h"
#include "tensorkeep/search/fst.h"

// A path's cost is its arcs' costs, less `acoustic_scale` times its labels' log-probabilities. A result's score is
// minus that. If no path reaches a final state, the cheapest is given, as cut off.

namespace tensorkeep {

struct WfstOptions {
  float acoustic_scale = 1;
  /// Paths that cost this much more than the cheapest are dropped...
  float beam = 16;
  /// ...but at most and at least this many go on.
  std::size_t max_active = 7000;
  std::size_t min_active = 20;
};

/// One label a frame, for CTC. A word starts at the frame where the graph emits it, and lasts until the next.
Hypothesis wfst_search(const Matrix& scores, const Fst& graph, const WfstOptions& options = {});

/// One label a step, for attention, and at most `limit` with the end. Paths with different labels are never merged.
/// Those that end are ranked by their cost for each step.
Hypothesis wfst_search(const Step& step, int end, std::size_t limit, const Fst& graph, const WfstOptions& options = {});

}  // namespace tensorkeep
