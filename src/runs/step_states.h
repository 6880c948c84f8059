#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/manifest.h"
#include "tensorkeep/runs/retention.h"

namespace tensorkeep {

/// Knows what training state our own steps have. It reads each manifest once.
class StepStates {
 public:
  explicit StepStates(FileSystem& fs) : fs_(fs) {}

  /// Saves reading a manifest that was just written.
  void remember(const std::string& name, const StepSummary& summary) { states_[name] = state_in(summary); }
  /// False too if it cannot be read.
  bool has_optimizer(const Entry& entry) { return entry.resumable && state_of(entry).has_optimizer; }

  /// Adds to the plan the newest step with an optimizer, so that a last save of the model alone does not displace it.
  /// Returns its index, if anything older goes.
  std::optional<std::size_t> keep_last_optimizer(const Listing& listing, RetentionPlan& plan);

  /// The files that go under `keep_resumable`, by index into the listing. A step with an optimizer keeps it unless
  /// `wanted` later ones that stay have one: a last save of the model alone is nothing to resume from.
  std::map<std::size_t, std::vector<std::string>> choose_to_shed(const Listing& listing, const RetentionPlan& plan,
                                                                 std::int64_t wanted);

 private:
  struct StepState {
    std::vector<std::string> files;
    bool has_optimizer = false;
  };

  static StepState state_in(const StepSummary& summary);
  StepState state_of(const Entry& entry);

  FileSystem& fs_;
  std::map<std::string, StepState> states_;
};

}  // namespace tensorkeep
