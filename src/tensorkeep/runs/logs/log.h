#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/value.h"
#include "tensorkeep/runs/listing.h"

// Scores from training logs, and their way to the right checkpoints.

namespace tensorkeep {

/// Scores that were logged together, and where in the training.
struct LogRecord {
  std::optional<std::int64_t> step;
  std::optional<std::int64_t> epoch;
  std::string checkpoint;  ///< If the record names one.
  Metrics metrics;
  std::size_t line = 0;
  /// The name of the folder that the log says the checkpoint was then saved in.
  std::string saved_in;
  /// Scores that it has but that cannot be read for certain, and why. They spoil only their own metric.
  std::map<std::string, std::string> doubts;

  /// Files a number as the step, the epoch or a score, by its name.
  void add(const std::string& name, double value);
  bool is_placed() const { return step || epoch || !checkpoint.empty(); }
};

struct Log {
  std::string path;
  std::vector<LogRecord> records;
  /// Athena's lines were seen, which count epochs from 0.
  bool from_athena = false;
};

enum class Column : std::uint8_t { kStep, kEpoch, kCheckpoint, kScore };
Column column_of(std::string_view name);

/// CSV, JSON, JSON Lines or text, gzipped or not; an event file; or a folder of event files.
Log read_log(FileSystem& fs, const std::string& path);

struct FoundLogs {
  std::vector<Log> logs;
  /// A line for each that cannot be read.
  std::vector<std::string> problems;
};

/// The event files in and below a folder, and tables with the usual names in it.
FoundLogs find_logs(FileSystem& fs, const std::string& folder);

/// A path that ends in the folder's own name, which "." and ".." do not.
std::string spelled_out(const std::string& folder);

/// Nothing unless some early line is a header with a step, epoch or checkpoint column.
std::optional<std::vector<LogRecord>> read_table(const std::vector<std::string>& lines);
/// Adds the "name: number" pairs of one line of text.
void read_pairs(std::string_view line, LogRecord& record);
void read_json_record(const Value& object, LogRecord& record);
bool is_event_file(std::string_view name);
/// `split` is put before the tags: "eval" for the files of that subfolder.
void read_events(FileSystem& fs, const std::string& path, std::string_view split, Log& log);

struct Matched {
  /// For each entry of the listing.
  std::vector<Metrics> metrics;
  /// Metrics that cannot be matched for certain, and the question to ask.
  std::map<std::string, std::string> unmatched;
};

Matched match_log(const Log& log, const Listing& listing, const RunOptions& options);

}  // namespace tensorkeep
