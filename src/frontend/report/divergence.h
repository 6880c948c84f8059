#pragma once

#include <optional>
#include <string>

#include "trainers/logs/curve.h"

namespace tensorkeep {

struct Divergence {
  /// From where on the curve has not come back.
  double x = 0;
  /// A clause for the user, which names the metric.
  std::string description;
};

/// Whether a curve ends as NaN or infinity, or is a loss that has blown up and stayed there. `ranks` says that
/// saves are chosen by it.
std::optional<Divergence> find_divergence(const Curve& curve, bool ranks);

}  // namespace tensorkeep
