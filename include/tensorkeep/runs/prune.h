#pragma once

#include <string>
#include <vector>

#include "tensorkeep/runs/retention.h"

namespace tensorkeep {

struct Verdict {
  Entry entry;
  /// Why it stays; empty if it goes.
  std::string reason;
  /// Of one that stays: the files of training state that go, by their paths within the save's folder.
  std::vector<std::string> shed_files;
};

/// Applies retention to any trainer's directory, or with `apply` false only says what would happen. Before anything
/// goes, checkpoints are read from the newest back until one proves whole and finite, and that one stays too. Throws
/// Error, asking for what would settle it, rather than delete on a guess.
std::vector<Verdict> prune_run(const std::string& folder, const Retention& rules, const RunOptions& options, bool apply,
                               const Context& context);

}  // namespace tensorkeep
