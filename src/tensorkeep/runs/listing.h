#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

using Metrics = std::map<std::string, double>;

/// Which end of a metric is best.
enum class Mode : std::uint8_t { kMin, kMax };

enum class State : std::uint8_t {
  kUnchecked,  ///< Another trainer's checkpoint, not opened yet. check() settles it.
  kComplete,
  kIncomplete,  ///< Half-written or damaged; `problem` says how.
  kLeftover,    ///< Later than the trainer's own records say the run has come.
  kAbandoned,   ///< Saved again, or left behind when the run was rolled back.
  kRemoved,     ///< Known only from the run's records.
};

std::string_view name_of(State state);
std::string_view name_of(Mode mode);
/// Takes "min" and "max". Throws Error.
Mode parse_mode(std::string_view name);

/// One checkpoint of a run.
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

  /// Whether `step` is known to count steps, and the epoch if that is known.
  bool counts_steps = false;
  std::optional<std::int64_t> epoch;
  /// Nothing says when it was saved: `step` is only its place in the order, and no log can be matched to it.
  bool step_is_place = false;
  /// A JSON file in its folder that the trainer writes last.
  std::string marker;
  bool finite = true;
  bool pinned = false;
  /// Whether a score has been added since it was saved.
  bool evaluated = false;

  bool usable() const { return state == State::kComplete || state == State::kUnchecked; }
};

/// How to read a run directory. None of it is needed for most.
struct RunOptions {
  /// TensorFlow's state file.
  std::string state_file = "checkpoint";
  /// Only names that this matches from their start are checkpoints: for folders with several series.
  std::string pattern;
  /// More scores: CSV, JSON Lines, TensorBoard events or text, gzipped or not.
  std::string log;
  /// Which training in the log, from 1, if it holds several.
  std::optional<int> training;
  /// A checkpoint's number, minus the epoch that the log gives it.
  std::optional<int> epoch_offset;
};

/// Any trainer's directory, in one shape.
struct Listing {
  std::string folder;
  std::string trainer;  ///< "tensorkeep", "TensorFlow", "Lightning" and so on.
  /// From oldest to newest.
  std::vector<Entry> entries;
  /// What the trainer itself chose its best by.
  std::string metric;
  std::optional<Mode> mode;
  /// The name of the checkpoint with the lowest loss, where a trainer records that but not the loss.
  std::string named_best;
  /// The name of the file that the trainer keeps its best in, such as "best.pt". It need not be among the entries.
  std::string best_copy;
  /// Metrics that were found but cannot be matched to checkpoints for certain, and why.
  std::map<std::string, std::string> unmatched;
  /// For the user.
  std::vector<std::string> notes;

  Entry* find(std::string_view name);
};

enum class Detail : std::uint8_t { kCheckpoints, kScores };

/// Lists a run, and writes nothing into it. A folder that is missing, or holds no checkpoints, has no entries.
Listing list_run(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail);

/// Opens an unchecked entry's headers to see whether it is whole. Returns whether it is complete.
/// Only damage makes it incomplete: an I/O error is thrown.
bool check(FileSystem& fs, Entry& entry);

/// Unix seconds.
double now();

}  // namespace tensorkeep
