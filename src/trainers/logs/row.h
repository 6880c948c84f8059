#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trainers/logs/name_table.h"

// What every reader of a log gives, one row at a time.

namespace tensorkeep {

/// What a number is, by its name. Of two that could be a row's step, the later in this list is.
enum class Column : std::uint8_t {
  kScore,
  kEpoch,
  kCallCount,   ///< "_step", which counts the calls of a logger unless it is told otherwise.
  kCheckpoint,  ///< A save's name or number.
  kStep,
  kGlobalStep,
};

Column column_of(std::string_view name);

/// Numbers the metrics of one log, from 0.
using MetricId = std::uint32_t;

/// All that a name says. Working it out is slow, so it is done once for each name.
struct Field {
  Column column = Column::kScore;
  MetricId metric = 0;
  /// Whether the name tells a score's good direction, as "loss" does and "lr" does not.
  bool has_direction = false;
};

/// Scores that were logged together, and where in the training.
struct LogRow {
  struct Score {
    MetricId metric;
    double value;
  };

  std::optional<std::int64_t> step;
  std::optional<std::int64_t> epoch;
  std::string checkpoint;  ///< If the row names one.
  std::vector<Score> scores;
  std::size_t line = 0;
  Column step_column = Column::kScore;

  /// Empties it, and keeps its memory.
  void start(std::size_t at_line) {
    step.reset();
    epoch.reset();
    checkpoint.clear();
    scores.clear();
    line = at_line;
    step_column = Column::kScore;
  }

  /// Files a number as the step, the epoch or a score.
  void add(const Field& field, double value) {
    if (field.column == Column::kScore) {
      scores.push_back({field.metric, value});
      return;
    }
    const bool is_whole = std::fabs(value) < 0x1p60 && value == static_cast<double>(static_cast<std::int64_t>(value));
    if (!is_whole) return;
    if (field.column == Column::kEpoch) {
      if (!epoch) epoch = static_cast<std::int64_t>(value);
    } else if (field.column > step_column) {
      step = static_cast<std::int64_t>(value);
      step_column = field.column;
    }
  }

  bool is_placed() const { return step || epoch || !checkpoint.empty(); }
};

/// Takes the rows of one log, which may lie in several files.
class LogSink {
 public:
  LogSink() = default;
  LogSink(const LogSink&) = delete;
  LogSink& operator=(const LogSink&) = delete;
  virtual ~LogSink() = default;

  /// Rows come in the order in which they were logged, at least within each metric.
  virtual void add(const LogRow& row) = 0;
  /// The rows that follow are from a file that was last written at this time, in Unix seconds.
  virtual void start_file(double /*modified*/) {}
  /// The log says that a save into a folder of this name followed the last row.
  virtual void add_save(std::string_view /*folder_name*/) {}

  /// Throws Error once the log has more names than the limit.
  Field field(std::string_view name);
  const std::string& name_of(MetricId metric) const { return names_[metric]; }

  /// A score that cannot be read might be the best, so none of its metric is used. The first reason is kept.
  void doubt(MetricId metric, const std::string& why) { doubts_.try_emplace(metric, why); }
  const std::map<MetricId, std::string>& doubts() const { return doubts_; }

  /// For the user.
  std::vector<std::string> notes;
  /// Set before reading "val_log.csv", whose "loss" must not be taken for the one in "train_log.csv".
  bool is_of_validation = false;

 private:
  MetricId id_of(const std::string& name);

  NameTable<Field> fields_;
  ByName<MetricId> ids_;
  std::vector<std::string> names_;
  std::map<MetricId, std::string> doubts_;
};

}  // namespace tensorkeep
