#pragma once

#include "tensorkeep/runs/choose.h"

namespace tensorkeep::cli {

/// A row for each checkpoint, and a sparkline for each metric.
void print_history(const Listing& listing, const std::optional<Ranking>& ranking, FileSystem& fs);

}  // namespace tensorkeep::cli
