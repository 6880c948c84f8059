#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/facts/listing.h"

namespace tensorkeep {

/// What "best" means. Either part may be left for the run to tell.
struct Criterion {
  std::string metric;
  std::optional<Mode> mode;
};

/// A criterion with nothing left open.
struct Ranking {
  std::string metric;
  Mode mode = Mode::kMin;

  /// Nothing if the entry has no such score, or it is NaN.
  std::optional<double> score(const Entry& entry) const;
  bool better(double a, double b) const { return mode == Mode::kMin ? a < b : a > b; }
  /// Indices of the scored entries, best first. Ties go to the later one.
  std::vector<std::size_t> order(const std::vector<Entry>& entries) const;
};

}  // namespace tensorkeep
