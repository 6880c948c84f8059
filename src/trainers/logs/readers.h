#pragma once

#include <functional>
#include <memory>

#include "tensorkeep/core/value.h"
#include "tensorkeep/io/file_system.h"
#include "trainers/logs/row.h"

// One reader for each form of log file. None holds more than a sample of its file.

namespace tensorkeep {

/// An event file, a table, JSON or text, whichever the file is. It gives no rows if it is none of them.
void read_log_file(FileSystem& fs, const std::string& path, LogSink& sink);
[[noreturn]] void fail_without_scores(const std::string& path);

/// A last line that was cut short is left out, and added to `notes`.
void for_each_whole_line(FileSystem& fs, const std::string& path, std::vector<std::string>& notes,
                         const std::function<void(std::string_view)>& on_line);

/// Is given every line of a file in turn, from the first.
class LineReader {
 public:
  LineReader() = default;
  LineReader(const LineReader&) = delete;
  LineReader& operator=(const LineReader&) = delete;
  virtual ~LineReader() = default;

  /// `number` counts from 1.
  virtual void read(std::string_view line, std::size_t number) = 0;
  virtual void finish() {}
};

/// The first lines of a file, from which its form is worked out.
using Sample = std::vector<std::string>;

/// Null unless some early line is a header with a step, epoch or checkpoint column.
std::unique_ptr<LineReader> table_reader(const Sample& sample, LogSink& sink);
/// Console output, in which any line may also be a JSON object.
std::unique_ptr<LineReader> console_reader(const Sample& sample, LogSink& sink);

/// Nothing unless `content` is a whole JSON object or list.
std::optional<Value> as_json(std::string_view content);
void read_json_object(const Value& object, LogSink& sink, LogRow& row);
/// Returns false if the line is not one whole JSON object.
bool read_json_line(std::string_view line, LogSink& sink, LogRow& row);
/// A list of records, an object with such a "log_history", or one with a list for each metric.
/// Returns whether it gave any row.
bool read_json_document(const Value& document, LogSink& sink);

bool is_event_file(std::string_view name);
/// `split` is put before the tags: "eval" for the files of that subfolder.
void read_events(FileSystem& fs, const std::string& path, std::string_view split, LogSink& sink);

}  // namespace tensorkeep
