#pragma once

#include <map>
#include <string>
#include <vector>

#include "trainers/logs/digest.h"

namespace tensorkeep {

/// One metric over a training, as one log or the saves' own scores give it.
struct Curve {
  struct Point {
    double x = 0;
    double y = 0;
  };

  std::string metric;
  /// What x counts, such as "step" or "epoch".
  std::string axis;
  /// The name of the log. Empty for the saves' own scores.
  std::string source;
  /// In the order of x. A y may be NaN or infinite.
  std::vector<Point> points;
  /// The stretches that a resumed training went back over.
  std::vector<std::vector<Point>> superseded;
  /// The point of each save that has one, by the index of its entry. All are among `points`.
  std::map<std::size_t, Point> saves;
  bool is_thinned = false;

  /// Adds the point too, if it is not there.
  void put_save(std::size_t entry, Point point);
};

/// A curve for each metric of a log that was read with `all_rows`. Adds to `notes` what they leave out.
std::vector<Curve> curves_of_log(const LogDigest& log, const Listing& listing, const RunOptions& options,
                                 std::vector<std::string>& notes);

}  // namespace tensorkeep
