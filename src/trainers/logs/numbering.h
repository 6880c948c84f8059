#pragma once

#include "trainers/logs/digest.h"

namespace tensorkeep {

/// The entries that can be matched by a number, and what is known of their numbers as a whole.
struct SaveNumbering {
  explicit SaveNumbering(const Listing& listing);

  /// The step at which a log would have its scores, if that is known.
  std::optional<std::int64_t> step_of(const Entry& entry) const;
  /// Its epoch, or else its number, which may be an epoch. Nothing if it is known only by its step.
  static std::optional<std::int64_t> epoch_or_number_of(const Entry& entry);

  std::vector<const Entry*> entries;
  /// The entry with the highest epoch or number. Null if there are no entries.
  const Entry* newest = nullptr;
  /// Of the epochs or numbers.
  /// Of the first save that was ever made, if the trainer is known to start at 0.
  std::optional<std::int64_t> first_number;
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  std::int64_t widest_gap = 1;
  /// Names of one step are one save.
  std::int64_t save_count = 0;
  std::int64_t highest_step = 0;

  bool steps_are_known = false;
  bool epochs_are_known = false;
  bool has_logged_steps = false;
  bool has_logged_epochs = false;
  /// The numbers count saves, and so say nothing about steps.
  bool counts_saves = false;
};

/// Works out a save's number minus its epoch in a log, where no trainer's rule and no option gives it.
class EpochOffsets {
 public:
  EpochOffsets(const LogDigest& log, const SaveNumbering& saves) : log_(log), saves_(saves) {}

  /// `series` is taken to be by epoch, whatever the log calls its `unit`. Throws Error where it would have to guess.
  std::int64_t find(const ScoreSeries& series, Unit unit, bool is_only_training);

  /// Asks whether the newest save is to be read in one of `ways`.
  [[noreturn]] void ask(const std::string& ways, std::int64_t other_offset) const;

 private:
  bool own_scores_agree(Unit unit, std::int64_t offset);
  bool agrees(const Entry& entry, Unit unit, std::int64_t epoch) const;

  const LogDigest& log_;
  const SaveNumbering& saves_;
  std::map<std::pair<Unit, std::int64_t>, bool> agreement_;
};

}  // namespace tensorkeep
