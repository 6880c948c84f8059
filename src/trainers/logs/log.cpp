#include "trainers/logs/log.h"

#include <cmath>

#include "core/limits.h"
#include "core/pattern.h"
#include "io/inflate.h"
#include "io/lines.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kLongestLog = std::uint64_t{1} << 30;

/// The line with "#" for each run of digits.
std::string outline_of(std::string_view line) {
  std::string outline;
  for (const char c : trim(line)) {
    const bool digit = c >= '0' && c <= '9';
    if (!digit || !outline.ends_with('#')) outline += digit ? '#' : c;
  }
  return outline;
}

/// Whether the last line stops part of the way through what the lines before it have, as "4,0." does after "3,0.61".
bool stops_short(const std::vector<std::string>& lines) {
  constexpr std::size_t kLinesCompared = 200;
  const std::string last = outline_of(lines.back());
  if (!contains(last, "#") || last.ends_with('}') || last.ends_with(']')) return false;
  bool begins_another = false;
  for (std::size_t i = lines.size() - std::min(lines.size(), kLinesCompared); i + 1 < lines.size(); ++i) {
    const std::string earlier = outline_of(lines[i]);
    if (earlier == last) return false;
    begins_another = begins_another || earlier.starts_with(last);
  }
  return begins_another;
}

/// A gzipped file that is cut short fails to unpack instead.
bool lacks_last_line_break(const Source& file) {
  return file.size() >= 2 && !is_gzipped(file) && !contains("\r\n", read_range(file, file.size() - 1, 1));
}

}  // namespace

Column column_of(std::string_view name) {
  static const Pattern kColumn(
      R"((?i)[\W_]*(?:(?:trainer|train|training)[\W_])?(?:((?:global[\W_]?)?steps?|iter(?:ation)?s?|(?:num_)?updates)|(epochs?)|(checkpoint|ckpt|file(?:name)?|path))(?:[\W_]+(?:no|nr|num|number|idx|index|id|name|path))?[\W_]*$)");
  const auto found = kColumn.match(name);
  if (!found) return Column::kScore;
  if (!(*found)[1].empty()) return Column::kStep;
  return (*found)[2].empty() ? Column::kCheckpoint : Column::kEpoch;
}

void LogRecord::add(const std::string& name, double value) {
  const Column column = column_of(name);
  const bool whole = value == std::floor(value) && std::fabs(value) < 0x1p62;
  if (column == Column::kScore) metrics[name] = value;
  if (column == Column::kEpoch && whole && !epoch) epoch = static_cast<std::int64_t>(value);
  if (column != Column::kScore && column != Column::kEpoch && whole && (!step || contains(lower(name), "global")))
    step = static_cast<std::int64_t>(value);
}

std::vector<std::string> read_whole_lines(FileSystem& fs, const std::string& path, std::vector<std::string>& notes) {
  std::vector<std::string> lines;
  std::uint64_t bytes = 0;
  for_each_line(fs, path, [&](std::string_view line) {
    bytes += line.size() + sizeof(std::string);
    if (bytes > kLongestLog) fail("the log is over the limit of {}", human_size(kLongestLog));
    lines.emplace_back(line);
  });
  if (!lines.empty() && stops_short(lines) && lacks_last_line_break(*fs.open(path))) {
    notes.push_back(text("{}: ignored line {}, which looks cut short; if it is whole, end it with a line break", path,
                         lines.size()));
    lines.pop_back();
  }
  return lines;
}

Log read_text_file(FileSystem& fs, const std::string& path) {
  Log log{path};
  const std::vector<std::string> lines = read_whole_lines(fs, path, log.notes);
  std::uint64_t bytes = 0;
  for (const std::string& line : lines) bytes += line.size() + sizeof(std::string);
  with_context(path, [&] {
    const auto document = bytes < limits::kHeaderBytes ? as_json(join(lines, "\n")) : std::nullopt;
    if (document) log.records = read_json_document(*document);
    if (log.records.empty()) log.records = read_table(lines);
    if (log.records.empty()) read_console_lines(lines, log);
  });
  return log;
}

void fail_without_scores(const std::string& path) {
  fail(
      "{}: no scores with a step or an epoch were found\n  hint: a table needs a \"step\" or \"epoch\" column; text "
      "needs lines like \"epoch: 3 loss: 0.25\"",
      path);
}

Log read_log(FileSystem& fs, const std::string& path) {
  Log log{path};
  if (fs.is_directory(path)) {
    read_event_folder(fs, path, log);
  } else if (is_event_file(base_name(path))) {
    read_events(fs, path, "", log);
  } else {
    log = read_text_file(fs, path);
  }
  if (log.records.empty()) fail_without_scores(path);
  return log;
}

}  // namespace tensorkeep
