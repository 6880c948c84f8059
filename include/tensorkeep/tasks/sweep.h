#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/runs/choose.h"

// Several runs, ranked together.

namespace tensorkeep {

/// The paths, with each folder of runs replaced by the runs in it. A run that is named twice is there once.
std::vector<std::string> runs_in(const std::vector<std::string>& paths, const RunOptions& options = {},
                                 const Context& context = {});

class Sweep {
 public:
  /// Lists the runs, with their scores. One with no checkpoints is passed over, with a note.
  explicit Sweep(const std::vector<std::string>& runs, const RunOptions& options = {}, Context context = {});
  /// Of runs that have been listed already. There is at least one.
  Sweep(std::vector<Listing> runs, Context context) : runs_(std::move(runs)), context_(std::move(context)) {}

  /// Their entries are checked only as far as a choice has needed.
  const std::vector<Listing>& runs() const { return runs_; }
  /// runs(), with every entry checked.
  const std::vector<Listing>& history();

  /// For each run, its `count` best by the one metric that ranks them all; none for a run without that metric.
  /// Throws Error if the runs do not agree on the metric, or on its direction.
  std::vector<Best> best_of_each(std::size_t count, const Criterion& criterion = {});
  /// At most `count` of all runs' checkpoints, best first.
  Best best(std::size_t count, const Criterion& criterion = {});

 private:
  std::vector<std::optional<Ranking>> rankings(const Criterion& criterion) const;

  std::vector<Listing> runs_;
  Context context_;
};

}  // namespace tensorkeep
