#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "tensorkeep/facts/listing.h"

namespace tensorkeep {

class Lease;

/// Which of the checkpoints that are there already a Watcher gives.
enum class Backlog : std::uint8_t {
  kNewest,
  kUnevaluated,  ///< Those that have not been given this evaluator's scores since they were saved.
  kAll,
};

struct WatchOptions {
  RunOptions run;
  Backlog backlog = Backlog::kUnevaluated;
  /// In our own runs, the checkpoint last given is pinned until the next is asked for, and for at most this many
  /// seconds if the process dies. 0 pins nothing.
  double lease_seconds = 60;
  /// What this evaluator measures, so that another's scores hide no checkpoint from it. Until Watcher::learn() or this
  /// says, it is taken to be the run's own metric.
  std::set<std::string> metrics;
  /// A name for the evaluator, such as its command, under which the run remembers what it measures. One that the run
  /// does not know yet is given a checkpoint even if all have scores.
  std::string evaluator;
  /// In place of the one that the run records.
  std::string metric_of_run;
};

/// Gives each complete checkpoint of a run once, in order, within a fraction of a second of its landing.
/// Use from one thread at a time.
class Watcher {
 public:
  Watcher(std::string folder, WatchOptions options, Context context);
  ~Watcher();

  /// Nothing if `timeout` seconds pass first.
  std::optional<Entry> next(double timeout);
  /// Tells it which scores its evaluator gives.
  void learn(const Metrics& scores);
  /// Whether the evaluator has anything to add to it, as far as is known.
  bool is_due(const Entry& entry) const;
  /// Lets go of the checkpoint last given.
  void release();

 private:
  void look();
  void recall_evaluator();

  std::string folder_;
  WatchOptions options_;
  Context context_;
  bool started_ = false;
  bool has_learnt_ = false;
  bool is_remembered_ = false;
  /// Where the checkpoints lie, which may be below `folder_`.
  std::string listed_folder_;
  std::set<std::string> backlog_;
  std::set<std::pair<std::string, double>> seen_;
  std::deque<Entry> pending_;
  std::unique_ptr<Lease> lease_;
};

/// Calls `attempt` a few times a second until it returns true, or `timeout` seconds have passed by the clock.
bool poll(double timeout, const Observer& observer, const std::function<bool()>& attempt);

}  // namespace tensorkeep
