#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runs/writer_pruning.h"
#include "store/shares.h"
#include "tensorkeep/runs/retention.h"
#include "tensorkeep/store/team.h"

namespace tensorkeep {

/// The one process that adds steps to a run. It takes the run over at its first save. Use from one thread at a time.
///
/// A save is begin(), then StepWriter::write() by each rank, then commit() with their receipts.
class RunWriter {
 public:
  RunWriter(std::shared_ptr<FileSystem> fs, std::string folder, Retention retention);

  struct Start {
    /// The name of the folder for this attempt, which nobody else uses.
    std::string attempt;
    EarlierSteps earlier;
  };

  Start begin(std::int64_t step, const Metrics& metrics, const Observer& observer);
  /// Makes the step durable and visible, then prunes. Throws ReplacedError if another writer has taken over.
  Entry commit(const std::string& attempt, std::int64_t step, const std::vector<Value>& receipts,
               const Metrics& metrics, const Observer& observer);
  /// Removes what a failed attempt wrote. Throws ReplacedError if that is why it failed.
  void abort(const std::string& attempt);

  /// All of that, called by every rank of a team. Only rank 0 takes the run over, commits, and writes side files.
  void save(Team& team, std::int64_t step, StepPart state, const Metrics& metrics, const Observer& observer);
  /// The same, for a single rank.
  Entry save(std::int64_t step, StepPart state, const Metrics& metrics, const Observer& observer);

 private:
  void take_over(std::int64_t step, const Observer& observer);
  void clear_debris(const Observer& observer);
  std::string newest_to_outlast(std::int64_t step, const Metrics& metrics) const;
  StepWriter& step_writer_for(int rank);

  std::shared_ptr<FileSystem> fs_;
  std::string folder_;
  Retention retention_;
  std::string token_;
  std::unique_ptr<Ledger> ledger_;
  std::unique_ptr<WriterPruning> pruning_;
  std::unique_ptr<StepWriter> step_writer_;
  std::int64_t attempts_ = 0;
  bool taken_over_ = false;
  bool has_had_scores_ = false;
  bool may_have_debris_ = true;
  Writers last_writers_;
};

}  // namespace tensorkeep
