#pragma once

#include <limits>
#include <set>

#include "tensorkeep/facts/listing.h"
#include "trainers/logs/row.h"
#include "trainers/logs/row_store.h"

// What is kept of a log: the rows that could belong to a save, and a few numbers about the rest.

namespace tensorkeep {

enum class Unit : std::uint8_t { kStep, kEpoch };

/// One metric in one training, by step or by epoch. A position is a step or an epoch, whichever it is by.
struct ScoreSeries {
  struct Point {
    double value = 0;
    std::optional<std::int64_t> epoch;
    /// 3 for the third position that has this metric. 0 for one that a resumed training put in between.
    std::int64_t ordinal = 0;
    std::optional<std::int64_t> step;
  };

  /// Only those that could belong to a save.
  std::map<std::int64_t, Point> points;
  /// These are about all positions, kept or not.
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::int64_t count = 0;
  double first_value = 0;
  double last_value = 0;
  std::optional<std::int64_t> step_of_last_row;
  /// If the last row is a second one at the last position and at the same step, the value of the first.
  std::optional<double> replaced_at_last;

  std::size_t first_line = 0;
  /// As RowStore numbers them.
  std::uint64_t first_row = 0;
  /// When the file with its last row was last written.
  double written_until = 0;
  /// How many of its rows the log says were followed by a save, and whether any of those went into the run's folder.
  std::int64_t announced_saves = 0;
  bool saved_here = false;

  /// Whether it has every position from the first to the last.
  bool is_dense() const { return last - first + 1 == count; }
  const Point* find(std::int64_t position) const;
};

/// One metric by step or by epoch. A new training begins where the count starts again from the beginning. Going back
/// only part of the way is a resumed training, whose later rows win.
struct ScoreTrack {
  std::vector<ScoreSeries> trainings;
  /// Then the last of `trainings` is not to be used.
  bool has_too_many_trainings = false;
  /// The rows that are coming in were in the log before.
  bool is_reprinting = false;
  std::int64_t previous_position = 0;
  std::uint64_t previous_row = 0;
};

/// What all the rows of a log show together.
struct LogExtent {
  std::optional<std::int64_t> last_step;
  std::optional<std::int64_t> first_epoch;
  std::optional<std::int64_t> last_epoch;
  /// Those that could belong to a save, with or without a score.
  std::set<std::int64_t> epochs;
  /// Steps that start again with each epoch do not say where in the training a row is.
  bool steps_restart = false;
  /// The steps may only count the calls of a logger.
  bool steps_count_calls = false;
  bool steps_equal_epochs = true;
  bool any_saved_here = false;
  bool has_scores = false;
};

/// Its memory grows with the number of saves and metrics, and not with the length of the log.
class LogDigest final : public LogSink {
 public:
  LogDigest(std::string path, const Listing& listing, const RunOptions& options);

  void add(const LogRow& row) override;
  void start_file(double modified) override { file_modified_ = modified; }
  void add_save(std::string_view folder_name) override;
  /// After the last row.
  void finish();

  const std::string& path() const { return path_; }
  const LogExtent& extent() const { return extent_; }
  MetricId metric_count() const { return static_cast<MetricId>(metrics_.size()); }
  const ScoreTrack& track(MetricId metric, Unit unit) const {
    return unit == Unit::kStep ? metrics_[metric].by_step : metrics_[metric].by_epoch;
  }
  /// The scores of rows that name a save, by that name. Every entry has an item.
  const ByName<Metrics>& named_scores() const { return named_scores_; }
  double oldest_save_time() const { return oldest_save_time_; }

  /// Which training to take, from 1. It is empty if the user's choice went to choosing one of a tracker's runs.
  std::optional<int> chosen_training;
  /// If it is set before reading, it gets all rows, and not only those that could belong to a save.
  std::optional<RowStore> all_rows;

 private:
  struct Tracks {
    ScoreTrack by_step;
    ScoreTrack by_epoch;
  };

  /// A row's step or epoch, and whether that could be a save's.
  struct Place {
    std::int64_t position = 0;
    bool is_wanted = false;
  };

  /// Positions between two that are wanted. Most rows lie in the same one as the row before.
  struct Gap {
    std::int64_t after = 0;
    std::int64_t before = 0;
  };

  void want_around(std::optional<std::int64_t> number, const RunOptions& options);
  void extend(const LogRow& row);
  /// Returns false for a row that was in the log before.
  bool add_score(ScoreTrack& track, Place place, double value, const LogRow& row);
  void keep(ScoreSeries& series, std::int64_t position, const ScoreSeries::Point& point);
  /// `gap` is that of the unit's last position.
  Place place_of(std::int64_t position, Gap& gap) const;

  std::string path_;
  std::string folder_name_;
  std::set<std::int64_t> wanted_;
  Gap gap_of_steps_;
  Gap gap_of_epochs_;
  /// Saves that are only counted may belong to the Nth row of a metric, for N up to this.
  std::int64_t highest_ordinal_ = 0;
  double oldest_save_time_ = std::numeric_limits<double>::infinity();

  std::vector<Tracks> metrics_;
  ByName<Metrics> named_scores_;
  LogExtent extent_;
  double file_modified_ = 0;
  std::uint64_t rows_ = 0;
  std::size_t points_kept_ = 0;
  /// Of the last row that had both.
  std::optional<std::pair<std::int64_t, std::int64_t>> previous_epoch_and_step_;
};

/// False for what is left over from another training, or was saved again.
bool may_get_scores(const Entry& entry);

}  // namespace tensorkeep
