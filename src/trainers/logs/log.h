#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/value.h"
#include "tensorkeep/facts/listing.h"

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
  bool has_scores() const { return !metrics.empty() || !doubts.empty(); }
};

struct Log {
  std::string path;
  std::vector<LogRecord> records;
  /// Athena's lines were seen, which count epochs from 0.
  bool from_athena = false;
  /// For the user.
  std::vector<std::string> notes;
};

/// CSV, JSON, JSON Lines or text, gzipped or not; an event file; or a folder of event files.
/// Throws Error if it holds no scores.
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

/// The lines of a text file, gzipped or not. A last line that was cut short is left out, and added to `notes`.
std::vector<std::string> read_whole_lines(FileSystem& fs, const std::string& path, std::vector<std::string>& notes);

/// Adds the "name: number" pairs of one line of text.
void read_pairs(std::string_view line, LogRecord& record);
void read_json_record(const Value& object, LogRecord& record);

struct Matched {
  /// For each entry of the listing.
  std::vector<Metrics> metrics;
  /// Metrics that cannot be matched for certain, and the question to ask.
  std::map<std::string, std::string> unmatched;
};

Matched match_log(const Log& log, const Listing& listing, const RunOptions& options);

}  // namespace tensorkeep
