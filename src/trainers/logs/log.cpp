#include "trainers/logs/log.h"

#include <filesystem>

#include "core/limits.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/pairs.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

/// Keeps every row.
class RecordList final : public LogSink {
 public:
  void add(const LogRow& row) override {
    if (records.size() == limits::kRecords) fail("it has more than the limit of {} records", limits::kRecords);
    copy_row(row, records.emplace_back(LogRecord{.line = row.line}));
  }

  void copy_row(const LogRow& row, LogRecord& record) const {
    if (!record.step) record.step = row.step;
    if (!record.epoch) record.epoch = row.epoch;
    if (!row.checkpoint.empty()) record.checkpoint = row.checkpoint;
    for (const LogRow::Score& score : row.scores) record.metrics[name_of(score.metric)] = score.value;
  }

  std::vector<LogRecord> records;
};

}  // namespace

Log read_log(FileSystem& fs, const std::string& path) {
  RecordList list;
  read_log_file(fs, path, list);
  if (list.records.empty()) fail_without_scores(path);
  Log log{.path = path, .records = std::move(list.records), .notes = std::move(list.notes)};
  for (const auto& [metric, why] : list.doubts()) log.doubts[list.name_of(metric)] = why;
  return log;
}

std::vector<std::string> read_whole_lines(FileSystem& fs, const std::string& path, std::vector<std::string>& notes) {
  std::vector<std::string> lines;
  std::uint64_t bytes = 0;
  for_each_whole_line(fs, path, notes, [&](std::string_view line) {
    bytes += line.size() + sizeof(std::string);
    if (bytes > limits::kBytesOfLines) fail("the file is over the limit of {}", human_size(limits::kBytesOfLines));
    lines.emplace_back(line);
  });
  return lines;
}

void read_pairs(std::string_view line, LogRecord& record) {
  RecordList names;
  LogRow row;
  PairReader(names).read(line, "", row);
  drop_contradictions(row, names);
  names.copy_row(row, record);
  for (const auto& doubt : names.doubts()) record.metrics.erase(names.name_of(doubt.first));
}

void read_json_record(const Value& object, LogRecord& record) {
  RecordList names;
  LogRow row;
  read_json_object(object, names, row);
  names.copy_row(row, record);
}

std::string spelled_out(const std::string& folder) {
  const std::string name = base_name(folder);
  if (is_url(folder) || (name != "." && name != "..")) return folder;
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::canonical(folder, error);
  return error ? folder : whole.string();
}

}  // namespace tensorkeep
