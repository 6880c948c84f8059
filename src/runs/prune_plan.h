#pragma once

#include <map>
#include <string>
#include <vector>

#include "saves/examine.h"
#include "tensorkeep/runs/prune.h"

namespace tensorkeep {

struct PrunePlan {
  Listing listing;
  std::vector<Verdict> verdicts;
};

/// What has been found by reading saves in full, by their names.
using Examinations = std::map<std::string, Examination>;

/// Deletes nothing. When it is called again with the same `examined`, it reads only the saves that are new to it.
PrunePlan plan_pruning(const std::string& folder, const Retention& rules, const RunOptions& options,
                       Examinations& examined, const Context& context);

}  // namespace tensorkeep
