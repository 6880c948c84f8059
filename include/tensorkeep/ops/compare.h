#pragma once

#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/observer.h"
#include "tensorkeep/ops/statistics.h"

namespace tensorkeep {

struct TensorPair {
  Tensor first;
  Tensor second;
  /// False if the shapes differ, or the dtypes cannot be compared.
  bool comparable = false;
  Distance distance;

  bool differs() const { return !comparable || distance.differing > 0; }
};

struct Comparison {
  /// Those that cannot be compared, then the rest from the most changed to the least.
  std::vector<TensorPair> pairs;
  std::vector<std::string> only_in_first;
  std::vector<std::string> only_in_second;
  /// How names that differ were paired.
  std::vector<std::string> explanations;

  /// Whether every tensor has a partner with the same shape and, within the tolerance, the same values.
  /// Dtypes and wrapper prefixes may differ.
  bool same() const;
};

Comparison compare(const Checkpoint& first, const Checkpoint& second, Tolerance tolerance = {},
                   const Observer& observer = {});

}  // namespace tensorkeep
