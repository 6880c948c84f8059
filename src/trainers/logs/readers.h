#pragma once

#include "trainers/logs/log.h"

// One reader for each form of log.

namespace tensorkeep {

enum class Column : std::uint8_t { kStep, kEpoch, kCheckpoint, kScore };
Column column_of(std::string_view name);

/// A table, JSON or text, whichever the file holds. It has no records if it is none of them.
Log read_text_file(FileSystem& fs, const std::string& path);
[[noreturn]] void fail_without_scores(const std::string& path);

/// Empty unless some early line is a header with a step, epoch or checkpoint column.
std::vector<LogRecord> read_table(const std::vector<std::string>& lines);

/// Nothing unless `content` is a whole JSON object or list.
std::optional<Value> as_json(std::string_view content);
/// A list of records, the Trainer's state, or Keras's history, which has a list per metric.
std::vector<LogRecord> read_json_document(const Value& document);

/// Console output, in which any line may also be a JSON object.
void read_console_lines(const std::vector<std::string>& lines, Log& log);

bool is_event_file(std::string_view name);
/// `split` is put before the tags: "eval" for the files of that subfolder.
void read_events(FileSystem& fs, const std::string& path, std::string_view split, Log& log);
/// The event files in a folder, and `depth` levels below it.
void read_event_folder(FileSystem& fs, const std::string& folder, Log& log, int depth = 2);

}  // namespace tensorkeep
