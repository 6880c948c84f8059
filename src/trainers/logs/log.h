#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/value.h"
#include "tensorkeep/facts/listing.h"

// Small logs and single lines, as records. scores.h gives a run's saves their scores, from logs of any size.

namespace tensorkeep {

/// Scores that were logged together, and where in the training.
struct LogRecord {
  std::optional<std::int64_t> step;
  std::optional<std::int64_t> epoch;
  std::string checkpoint;  ///< If the record names one.
  Metrics metrics;
  std::size_t line = 0;
};

struct Log {
  std::string path;
  std::vector<LogRecord> records;
  /// Metrics with a score that cannot be read for certain, and why. The records lack those scores.
  std::map<std::string, std::string> doubts;
  /// For the user.
  std::vector<std::string> notes;
};

/// All records of a table, JSON or text, gzipped or not, or of an event file.
/// Throws Error if it holds no scores, or over a million records.
Log read_log(FileSystem& fs, const std::string& path);

/// The lines of a text file, gzipped or not. A last line that was cut short is left out, and added to `notes`.
std::vector<std::string> read_whole_lines(FileSystem& fs, const std::string& path, std::vector<std::string>& notes);

/// Adds the "name: number" pairs of one line of text.
void read_pairs(std::string_view line, LogRecord& record);
void read_json_record(const Value& object, LogRecord& record);

/// A path that ends in the folder's own name, which "." and ".." do not.
std::string spelled_out(const std::string& folder);

}  // namespace tensorkeep
