#pragma once

#include <string>
#include <vector>

#include "frontend/report/run_facts.h"

namespace tensorkeep {

struct Charts {
  /// What page/page.js draws: the names of the runs and of their saves, and each chart with its lines.
  std::string json;
  /// Values that were logged only once, such as "train_runtime 61.5". They need no chart.
  std::vector<std::string> single_values;
  bool is_empty = true;
};

/// A chart for each metric, with a line for each run. The one that ranks comes first.
Charts charts_of(const std::vector<RunFacts>& runs);

/// The word that the page's styles and scripts know it by. Empty if it gets no mark.
std::string_view mark_of(Standing standing);

}  // namespace tensorkeep
