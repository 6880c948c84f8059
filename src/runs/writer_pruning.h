#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "runs/step_states.h"
#include "store/thinning.h"

namespace tensorkeep {

/// Applies a run's rules after each save of its writer. It reads no tensors, unless damage has been reported.
class WriterPruning {
 public:
  WriterPruning(FileSystem& fs, Ledger& ledger, const Retention& retention, std::string token)
      : fs_(fs), ledger_(ledger), retention_(retention), token_(std::move(token)), states_(fs) {}

  /// Tells it of a step that the writer has just committed.
  void add(const std::string& name, const StepSummary& summary);
  void prune(const Observer& observer);
  /// Deletes folders that are no steps, and finishes what a crash has left of shedding.
  void clear(const Findings& findings, const Observer& observer);
  /// Whether a folder was pruned by this writer, and is still there.
  bool is_undeleted(const std::string& name) const { return undeleted_steps_.contains(name); }

 private:
  std::pair<Listing, RetentionPlan> plan_among(const std::vector<std::string>& folders);
  State state_of(const Entry& entry);
  std::vector<std::string> choose_to_remove(const std::vector<std::string>& folders);
  std::vector<std::string> choose_to_shed(const std::vector<std::string>& folders);
  void record_verdicts();
  void note_obstacles(const Observer& observer);

  FileSystem& fs_;
  Ledger& ledger_;
  const Retention& retention_;
  std::string token_;
  StepStates states_;
  /// Steps, and steps' states, that are tried again after each save.
  std::set<std::string> undeleted_steps_;
  std::set<std::string> undeleted_states_;
  std::set<std::string> whole_steps_;
  /// Whether each that was read in full is sound, until the journal has that.
  std::map<std::string, bool> verdicts_;
  bool has_noted_damage_ = false;
  std::size_t backlog_ = 0;
  std::size_t next_backlog_warning_ = 8;
};

}  // namespace tensorkeep
