#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/evidence.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

using Metrics = std::map<std::string, double>;

/// Which end of a metric is best.
enum class Mode : std::uint8_t { kMin, kMax };

enum class State : std::uint8_t {
  kUnchecked,  ///< Another trainer's checkpoint, not opened yet.
  kComplete,
  kIncomplete,  ///< Half-written or damaged; `problem` says how.
  kLeftover,    ///< Not of the current training, or later than the trainer's own records say that it has come.
  kAbandoned,   ///< Saved again, or left behind when the run was rolled back.
  kRemoved,     ///< It was saved, as the run's records show, and is gone.
  kUnreadable,  ///< Not known to be damaged, but in a form that we cannot read; `problem` says which.
  kMissing,     ///< Our journal lists it, but its folder is gone.
  kLogged,      ///< The run's records have scores for this step, but nothing shows that it was ever saved.
};

/// What the number of a save counts. Two counts can be compared only if they count the same.
enum class Counts : std::uint8_t {
  kUnknown,  ///< "model_7.pt".
  kSteps,
  kEpochs,
  kSaves,  ///< The 21st save, however many steps lie between saves.
  kPlace,  ///< Nothing says when it was saved, so the saves were numbered from 1 in their order.
};

std::string_view name_of(State state);
std::string_view name_of(Mode mode);
std::string_view name_of(Counts counts);
/// Takes "min" and "max". Throws Error.
Mode parse_mode(std::string_view name);

/// One save of a run, as far as it is known without reading its tensors.
struct Entry {
  /// The step; or the epoch or other number, if that is all that the trainer records.
  /// Usable entries of one step are one save under several names.
  std::int64_t step = 0;
  std::string name;  ///< Within the run's folder, and unique there.
  std::string path;
  double time = 0;  ///< Unix seconds.
  Metrics metrics;
  State state = State::kUnchecked;
  std::string problem;

  /// What `step` counts, and the epoch if that is known.
  Counts counts = Counts::kUnknown;
  std::optional<std::int64_t> epoch;
  /// The step and the epoch under which the trainer's logs file this save's scores, where the trainer's rule is known.
  std::optional<std::int64_t> logged_step;
  std::optional<std::int64_t> logged_epoch;

  /// The other names in the run's folder that belong to this save: its shards, or an optimizer's file beside it.
  std::vector<std::string> companions;
  /// The file in its folder that the trainer writes last.
  std::string marker;
  /// Whether it is incomplete only because its writer has not finished, or never did.
  bool unfinished = false;
  /// Why pruning must leave it alone, whatever the rules say. Empty for most.
  std::string spared;
  /// Whether `state` speaks for the files of its training state too, and not only for the model.
  bool state_is_checked = false;
  bool finite = true;
  bool pinned = false;
  /// False for a step of our own that has kept only its model.
  bool resumable = true;
  /// Whether our journal records that a reader found it damaged.
  bool was_found_damaged = false;
  /// Whether a score has been added since it was saved.
  bool evaluated = false;

  /// Whether it is known from the run's records alone, and no files are to be expected.
  bool is_only_recorded() const { return state == State::kRemoved || state == State::kLogged; }
  /// Whether it may be chosen.
  bool usable() const { return state == State::kComplete || state == State::kUnchecked || state == State::kUnreadable; }
};

/// What a save is wanted for.
enum class Need : std::uint8_t {
  kModel,
  kResume,  ///< Its training state must be whole too.
};

/// How to read a run directory. None of it is needed for most.
struct RunOptions {
  /// TensorFlow's state file.
  std::string state_file = "checkpoint";
  /// Only names that this matches from their start are checkpoints: for folders with several series.
  std::string pattern;
  /// More scores: a table, JSON, text, or a tracker's files.
  std::string log;
  /// Which training in the log, from 1, if it holds several.
  std::optional<int> training;
  /// A checkpoint's number, minus the epoch that the log gives it.
  std::optional<int> epoch_offset;
  /// The saves are of one training, whatever the times of their files suggest.
  bool one_training = false;
};

/// The job, with its resumes, that wrote a run's usable entries. Saves of other jobs in the folder are leftovers.
struct Training {
  /// Whether it saved through us, so that the journal states all facts and nothing is guessed.
  bool is_ours = false;
  /// Why its trainer was taken to be that one.
  Reason trainer;
  /// What shows that the saves' numbers count time. Without it they might count shards, folds or widths.
  std::optional<Reason> numbers_count_time;
  /// A second number in the saves' names that changes, and is neither a counter nor a score: "split" for
  /// "split2_epoch7.pt". Empty if there is none.
  std::string unexplained_number;
  /// The number of its first save, where it counts its saves and is known to start at 0.
  std::optional<std::int64_t> first_number;
  /// Why the usable entries may yet be of several trainings. Empty if nothing suggests so.
  std::string doubt;
};

/// Any trainer's directory, in one shape.
struct Listing {
  std::string folder;
  std::string trainer;  ///< "tensorkeep", "TensorFlow", "Lightning" and so on.
  /// From oldest to newest.
  std::vector<Entry> entries;
  Training training;
  /// What the trainer itself chose its best by.
  std::string metric;
  std::optional<Mode> mode;
  /// The rules of retention, such as "keep_last", of our run's last writer. They are only shown: each goes by its own.
  Metrics rules;
  /// Whether the trainer's records give that metric no name, so that it has ours.
  bool metric_is_unnamed = false;
  /// The name of the checkpoint with the lowest loss, where a trainer records that but not the loss.
  std::string named_best;
  /// The name of the save that the trainer keeps as its best, such as "best.pt". It need not be among the entries.
  std::string best_copy;
  /// Models in the folder, such as "final" and "best.pt", that have no place among the entries.
  std::vector<std::string> other_models;
  /// Metrics that were found but cannot be matched to checkpoints for certain, and why.
  std::map<std::string, std::string> unmatched;
  /// What is wrong with each log that lies in the run and cannot be read.
  std::vector<std::string> unreadable_logs;
  /// For the user.
  std::vector<std::string> notes;
  /// Those of the notes that say that one of our own runs has lost records or folders.
  std::vector<std::string> losses;
  /// Whether a record of our journal cannot be read. It may have been a pin or a score.
  bool has_damaged_records = false;

  Entry* find(std::string_view name);
};

/// Unix seconds.
double now();

}  // namespace tensorkeep
