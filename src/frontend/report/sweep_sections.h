#pragma once

#include <string>
#include <vector>

#include "frontend/report/run_facts.h"

// The parts of the page that are about several runs, as HTML.

namespace tensorkeep {

/// Names each run without the folders that all lie in.
void give_short_names(std::vector<RunFacts>& runs);

/// The runs, best first, and the command for their average.
std::string summary_of_sweep(const std::vector<RunFacts>& runs, const ReportOptions& options, const Context& context);
/// Each run's own sections, folded away.
std::string details_of_sweep(const std::vector<RunFacts>& runs, const ReportOptions& options);

}  // namespace tensorkeep
