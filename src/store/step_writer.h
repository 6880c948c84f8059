#pragma once

#include <map>
#include <string>

#include "store/copies.h"
#include "store/grouping.h"

namespace tensorkeep {

/// What one rank writes of a step. The tree of a rank after the first is a map, by path, of what differs from rank 0's.
struct StepPart {
  Checkpoint checkpoint;
  /// By their paths within the step.
  std::map<std::string, SourcePtr> side_files;
  /// Those that have been taken already.
  ContentHashes hashes;
};

/// Writes one rank's files, step after step. What has not changed is linked, or copied inside the bucket.
class StepWriter {
 public:
  StepWriter(std::shared_ptr<FileSystem> fs, const std::string& run, int rank)
      : fs_(std::move(fs)), run_(run), rank_(rank), grouping_(rank), copies_(*fs_, run) {}

  int rank() const { return rank_; }

  /// Puts the files in the run's folder `step`, durably. Returns the receipt: what they hold, with checksums.
  Value write(const std::string& step, StepPart part, const EarlierSteps& earlier, const Observer& observer);

 private:
  std::shared_ptr<FileSystem> fs_;
  std::string run_;
  int rank_;
  Grouping grouping_;
  Copies copies_;
};

}  // namespace tensorkeep
