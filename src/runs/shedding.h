#pragma once

#include <map>
#include <string>
#include <vector>

#include "tensorkeep/runs/retention.h"

namespace tensorkeep {

/// Says which of our own steps lose which files under `keep_resumable`. It reads each manifest once.
class Shedding {
 public:
  explicit Shedding(FileSystem& fs) : fs_(fs) {}

  /// By index into the listing. A step with an optimizer keeps it unless `wanted` later ones that stay have one: a last
  /// save of the model alone is nothing to resume from.
  std::map<std::size_t, std::vector<std::string>> choose(const Listing& listing, const RetentionPlan& plan,
                                                         std::int64_t wanted);

 private:
  struct StepState {
    std::vector<std::string> files;
    bool has_optimizer = false;
  };

  const StepState& state_of(const Entry& entry);

  FileSystem& fs_;
  std::map<std::string, StepState> states_;
};

}  // namespace tensorkeep
