#pragma once

#include <string>

#include "frontend/report/run_facts.h"

// The parts of the page that are about one run, as HTML.

namespace tensorkeep {

/// What is wrong with the run: divergence, damage, a leak. Each line begins with `prefix`.
std::string alerts_of(const RunFacts& run, const std::string& prefix);
/// The latest and the best, and the command for the average.
std::string summary_of(const RunFacts& run, const ReportOptions& options);
/// Retention, the disk, each save, and the layers that moved. `id` tells its tables from those of other runs.
std::string details_of(const RunFacts& run, const ReportOptions& options, const std::string& id);

/// "step 400", or "epoch 3" where the trainer counts those.
std::string place_of(const Entry& entry);

}  // namespace tensorkeep
