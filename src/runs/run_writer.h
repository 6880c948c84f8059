#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "formats/manifest.h"
#include "store/ledger.h"
#include "tensorkeep/runs/retention.h"
#include "tensorkeep/store/team.h"

namespace tensorkeep {

/// The one process that adds steps to a run. It takes the run over at its first save. Use from one thread at a time.
///
/// A save is begin(), then write_step_part() by each rank, then commit() with their receipts.
class RunWriter {
 public:
  RunWriter(std::shared_ptr<FileSystem> fs, std::string folder, Retention retention);

  /// Returns the folder for this attempt, which nobody else uses.
  std::string begin(std::int64_t step, const Observer& observer);
  /// Makes the step durable and visible, then prunes. Throws ReplacedError if another writer has taken over.
  Entry commit(const std::string& attempt, std::int64_t step, const std::vector<Value>& receipts,
               const Metrics& metrics, const Observer& observer);
  /// Removes what a failed attempt wrote. Throws ReplacedError if that is why it failed.
  void abort(const std::string& attempt);

  /// All of that, called by every rank of a team. Only rank 0 takes the run over, and commits.
  void save(Team& team, std::int64_t step, const Checkpoint& checkpoint, const Metrics& metrics,
            const Observer& observer);
  /// The same, for a single rank.
  Entry save(std::int64_t step, const Checkpoint& checkpoint, const Metrics& metrics, const Observer& observer);

 private:
  void prune(const Observer& observer);
  void clear_debris();

  std::shared_ptr<FileSystem> fs_;
  std::string folder_;
  Retention retention_;
  std::string token_;
  std::unique_ptr<Ledger> ledger_;
  std::uint64_t attempts_ = 0;
  bool taken_over_ = false;
  bool has_had_scores_ = false;
  bool may_have_debris_ = true;
  std::size_t next_backlog_warning_ = 8;
};

}  // namespace tensorkeep
