#pragma once

#include <string>
#include <vector>

#include "trainers/logs/curve.h"

namespace tensorkeep {

struct RunCurves {
  std::vector<Curve> curves;
  /// What could not be drawn.
  std::vector<std::string> notes;
};

/// Of a listing whose entries have been checked. Null if there is none.
const Entry* newest_complete(const Listing& listing);

/// Every metric of a run, from its logs and from its saves' scores. What several of those record is there once.
/// `given_folder` is what the user typed. A log with more than `most_points` values is thinned out.
RunCurves curves_of_run(FileSystem& fs, const std::string& given_folder, const Listing& listing,
                        const RunOptions& options, std::size_t most_points);

}  // namespace tensorkeep
