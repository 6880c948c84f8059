#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "runs/step_states.h"
#include "store/shares.h"
#include "store/thinning.h"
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
  void prune(const Observer& observer);
  void shed(const std::vector<std::string>& folders, const Observer& observer);
  std::pair<Listing, RetentionPlan> plan_among(const std::vector<std::string>& folders);
  bool is_sound(const Entry& entry);
  void note_undeleted(const Undeleted& failures, std::set<std::string>& to_retry, const Observer& observer);

  std::shared_ptr<FileSystem> fs_;
  std::string folder_;
  Retention retention_;
  std::string token_;
  StepStates step_states_;
  std::unique_ptr<Ledger> ledger_;
  std::unique_ptr<StepWriter> step_writer_;
  std::int64_t attempts_ = 0;
  bool taken_over_ = false;
  bool has_had_scores_ = false;
  bool may_have_debris_ = true;
  /// Steps, and steps' states, that are tried again after each save.
  std::set<std::string> undeleted_steps_;
  std::set<std::string> undeleted_states_;
  std::map<std::string, bool> soundness_;
  std::uint64_t damage_reports_seen_ = 0;
  Writers last_writers_;
  bool has_noted_damage_ = false;
  std::size_t next_backlog_warning_ = 8;
};

}  // namespace tensorkeep
