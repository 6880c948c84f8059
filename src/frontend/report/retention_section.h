#pragma once

#include <string>

#include "frontend/report/run_facts.h"

namespace tensorkeep {

/// What each rule keeps, and what none does. A run without rules is shown with a usual pair of them.
std::string retention_section(const RunFacts& run, const ReportOptions& options, const std::string& id);

}  // namespace tensorkeep
