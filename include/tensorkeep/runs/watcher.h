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
  kUnevaluated,  ///< Those that have not been given a score since they were saved.
  kAll,
};

struct WatchOptions {
  RunOptions run;
  Backlog backlog = Backlog::kUnevaluated;
  /// In our own runs, the checkpoint last given is pinned until the next is asked for, and for at most this many
  /// seconds if the process dies. 0 pins nothing.
  double lease_seconds = 60;
};

/// Gives each complete checkpoint of a run once, in order, within a fraction of a second of its landing.
class Watcher {
 public:
  Watcher(std::string folder, WatchOptions options, Context context);
  ~Watcher();

  /// Nothing if `timeout` seconds pass first.
  std::optional<Entry> next(double timeout);
  /// Lets go of the checkpoint last given.
  void release();

 private:
  void look();

  std::string folder_;
  WatchOptions options_;
  Context context_;
  bool started_ = false;
  std::set<std::pair<std::string, double>> seen_;
  std::deque<Entry> pending_;
  std::unique_ptr<Lease> lease_;
};

/// Calls `attempt` a few times a second until it returns true, or `timeout` seconds have passed by the clock.
bool poll(double timeout, const Observer& observer, const std::function<bool()>& attempt);

}  // namespace tensorkeep
