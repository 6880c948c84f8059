#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "tensorkeep/facts/listing.h"

namespace tensorkeep {

/// How much each layer changed from one checkpoint to the next, relative to its size.
struct Movement {
  struct Interval {
    std::int64_t from = 0;
    std::int64_t to = 0;
    std::map<std::string, double> layers;
  };

  std::vector<Interval> intervals;
  /// Why some could not be compared.
  std::string problem;
};

/// Compares a few evenly spaced saves of a run, each pair only once.
class MovementReader {
 public:
  /// If the deadline passes first, it gives what it gave last.
  Movement look(const Listing& listing, double deadline, const Context& context);

 private:
  /// The names and the times of two saves.
  using Pair = std::tuple<std::string, double, std::string, double>;

  std::map<Pair, Movement> compared_;
  Movement last_;
};

}  // namespace tensorkeep
