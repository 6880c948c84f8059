#pragma once

#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// Keeps the tallies of one try at an output back, so that a try which a live run's pruning ends is not counted too.
class HeldTallies {
 public:
  /// `callers` must outlive this object.
  explicit HeldTallies(const Context& callers) : callers_(callers), context_(callers) {
    context_.on_tally = [this](const Tally& tally) { held_.push_back(tally); };
  }
  HeldTallies(const HeldTallies&) = delete;
  HeldTallies& operator=(const HeldTallies&) = delete;

  /// For the try.
  const Context& context() const { return context_; }

  /// Once it has succeeded.
  void release() const {
    for (const Tally& tally : held_) callers_.tally(tally.action, tally.kind, tally.names);
  }

 private:
  const Context& callers_;
  Context context_;
  std::vector<Tally> held_;
};

}  // namespace tensorkeep
