#pragma once

#include <string>
#include <vector>

#include "frontend/report/run_facts.h"

// The lines that the page offers for a shell. They run in the folder where the report was made.

namespace tensorkeep {

/// Empty if the run has nothing to average.
std::string average_command(const RunFacts& run, const ReportOptions& options);
/// For the mean of each run's best. `run` is any of them.
std::string soup_command(const std::vector<std::string>& paths, const RunFacts& run, const ReportOptions& options);
/// It deletes nothing.
std::string prune_command(const RunFacts& run, const Retention& rules, const ReportOptions& options);

/// "--keep-last 2" for the rule "keep_last".
std::string spelled_rule(const std::string& name, double value);

}  // namespace tensorkeep
