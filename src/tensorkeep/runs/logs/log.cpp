#include "tensorkeep/runs/logs/log.h"

#include <cmath>

#include "tensorkeep/containers/json.h"
#include "tensorkeep/core/limits.h"
#include "tensorkeep/core/pattern.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/core/tree.h"
#include "tensorkeep/io/inflate.h"
#include "tensorkeep/io/paths.h"
#include "tensorkeep/runs/choose.h"
#include "tensorkeep/runs/trainers/state_file.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

constexpr std::uint64_t kLongestLog = std::uint64_t{1} << 30;
constexpr std::size_t kLongestTextLine = 8192;

/// A whole file of JSON: a list of records, the Trainer's state, or Keras's history, which has a list per metric.
std::vector<LogRecord> records_from_document(const Value& document) {
  std::vector<LogRecord> records;
  const Value& list = document.is(Kind::kList) ? document : document["log_history"];
  for (const Value& object : list.items())
    read_json_record(object, records.emplace_back(LogRecord{.line = records.size() + 1}));
  for (const auto& [name, column] : list.is_null() ? document.entries() : Value().entries()) {
    for (std::size_t i = 0; column.is(Kind::kList) && i < column.items().size(); ++i) {
      if (i == records.size()) records.push_back({.line = i + 1});
      if (column.item(i).is_number()) records[i].add(name.str(), column.item(i).number());
    }
  }
  for (std::size_t i = 0; list.is_null() && i < records.size(); ++i) {
    if (!records[i].is_placed()) records[i].epoch = static_cast<std::int64_t>(i);
  }
  return records;
}

std::optional<Value> as_json(std::string_view content) {
  content = trim(content);
  if (!content.starts_with('{') && !content.starts_with('[')) return std::nullopt;
  try {
    return parse_json(content);
  } catch (const DamagedError&) {
    return std::nullopt;
  }
}

/// Text, in which any line may also be a JSON object.
void read_lines(const std::vector<std::string>& lines, Log& log) {
  static const Pattern kEpochHeading(R"((?i)\W*epoch\W{1,3}(\d+)(\s*(/|of)\s*\d+)?\W*$)");
  static const Pattern kAthenaLine(
      R"(epoch: \d+\s+loss: [\d.]+\s+(\w*Accuracy|AverageLoss): |global_steps: \d+\s+learning_rate)");
  static const Pattern kSaving(R"(saving model in\s*:\s*(\S+))");
  std::optional<std::int64_t> heading;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const std::string_view line = trim(lines[i]);
    LogRecord record{.line = i + 1};
    if (const auto object = line.starts_with("{\"") ? as_json(line) : std::nullopt) {
      read_json_record(*object, record);
    } else if (line.size() > kLongestTextLine) {
      continue;
    } else if (const auto epoch = kEpochHeading.match(line)) {
      heading = parse_int((*epoch)[1]);
    } else if (const auto saving = kSaving.search(line); saving && !log.records.empty()) {
      log.records.back().saved_in = base_name(folder_of((*saving)[1]));
    } else {
      read_pairs(line, record);
      log.from_athena = log.from_athena || (record.is_placed() && kAthenaLine.search(line));
      // Keras prints "Epoch 3/10", and the scores on a line of their own.
      const bool has_score = std::ranges::any_of(
          record.metrics, [](const auto& score) { return mode_from_name(score.first).has_value(); });
      if (!record.is_placed() && has_score && !contains(lower(line), "test")) record.epoch = heading;
    }
    if (record.is_placed() && !record.metrics.empty()) log.records.push_back(std::move(record));
  }
}

void add_event_files(FileSystem& fs, const std::string& folder, int depth, Log& log) {
  static const Pattern kSplit(R"((train|eval|val|valid|validation|dev|test)(_\w+)?$)");
  static const Pattern kCheckpointFolder(R"((checkpoint|ckpt|step|epoch)[\w=-]*\d$|variables$)");
  const std::string own_name = base_name(folder);
  for (const std::string& name : fs.list(folder)) {
    const std::string path = join_path(folder, name);
    if (is_event_file(name)) {
      read_events(fs, path, kSplit.match(own_name) ? own_name : "", log);
    } else if (depth > 0 && !name.starts_with('.') && !contains(name, ".data-") && !kCheckpointFolder.match(name) &&
               fs.is_directory(path)) {
      add_event_files(fs, path, depth - 1, log);
    }
  }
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

void read_pairs(std::string_view line, LogRecord& record) {
  static const Pattern kPair(
      R"re((?ix) (?<![\w.]) ((?:(?:train|training|val|valid|validation|dev|eval|test|global)\ )? [a-z][\w/@.]*?)
           (?: ['"]?\s*[:=]\s*(?:tensor\(|np\.float\d+\(|['"\[])?\s* | (\s+\[?) )
           ([-+]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[-+]?\d+)?|nan|[-+]?inf) (%)? (?![\w:]|\.\d|-\d))re");
  static const Pattern kSplitWord(R"((?i)(?<![\w/.-])(train|training|val|valid|validation|dev|eval|test)(?![\w/.-]))");
  for (const auto& pair : kPair.find_all(line)) {
    std::string name = replace_all(pair[1], " ", "_");
    const bool is_score = column_of(name) == Column::kScore;
    // With only a space between them, the word must be one that a number is expected after.
    if (!pair[2].empty() && is_score && !mode_from_name(name)) continue;
    // "[valid] loss: 0.3" must not take the place of "[train] loss: 0.2".
    const auto words = kSplitWord.find_all(line.substr(0, pair[0].data() - line.data()));
    if (is_score && !words.empty() && !kSplitWord.match(replace_all(replace_all(name, "_", " "), "/", " ")))
      name = text("{}_{}", lower(words.back()[1]), name);
    // A comma groups thousands in a count, and is the decimal mark in a score.
    const auto number = parse_double(replace_all(pair[3], ",", is_score ? "." : ""));
    if (number) record.add(name, pair[4].empty() ? *number : *number / 100);
  }
}

void read_json_record(const Value& object, LogRecord& record) {
  visit(object, [&](const Value& value, const std::string& path) {
    const std::string name = path.starts_with("metrics/") ? path.substr(8) : path;
    if (value.is_number()) record.add(name, value.number());
    if (!value.is(Kind::kString)) return value.is(Kind::kMap);
    if (const auto number = parse_double(value.str())) {
      record.add(name, *number);
    } else if (column_of(name) == Column::kCheckpoint) {
      record.checkpoint = stored_name(value.str());
    }
    return false;
  });
  // Training and validation records that share their keys are told apart by a field.
  for (const char* key : {"split", "phase", "mode", "stage"}) {
    const std::string split = object[key].str_or("");
    if (split.empty()) continue;
    Metrics renamed;
    for (const auto& [name, value] : record.metrics) renamed[text("{}_{}", split, name)] = value;
    record.metrics = std::move(renamed);
    break;
  }
}

Log read_log(FileSystem& fs, const std::string& path) {
  Log log{path};
  if (fs.is_directory(path)) {
    add_event_files(fs, path, 2, log);
  } else if (is_event_file(base_name(path))) {
    read_events(fs, path, "", log);
  } else {
    std::vector<std::string> lines;
    std::uint64_t bytes = 0;
    for_each_line(fs, path, [&](std::string_view line) {
      if ((bytes += line.size() + 32) > kLongestLog) fail("the log is over the limit of {}", human_size(kLongestLog));
      lines.emplace_back(line);
    });
    with_context(path, [&] {
      const auto document = bytes < limits::kHeaderBytes ? as_json(join(lines, "\n")) : std::nullopt;
      if (document) log.records = records_from_document(*document);
      if (!log.records.empty()) return;
      if (auto rows = read_table(lines)) log.records = *std::move(rows);
      if (log.records.empty()) read_lines(lines, log);
    });
  }
  if (log.records.empty())
    fail(
        "{}: no scores with a step or an epoch were found\n  hint: a table needs a \"step\" or \"epoch\" column; text "
        "needs lines like \"epoch: 3 loss: 0.25\"",
        path);
  return log;
}

std::vector<Log> find_logs(FileSystem& fs, const std::string& folder, std::vector<std::string>& notes) {
  static const Pattern kTable(R"((?i)(metrics|history|(train(ing)?[_-]?)?log|training)\.(csv|tsv|jsonl)$)");
  std::vector<Log> logs;
  const auto try_to = [&](const auto& read) {
    try {
      if (Log log = read(); !log.records.empty()) logs.push_back(std::move(log));
    } catch (const IoError&) {
      throw;
    } catch (const Error& error) {
      notes.push_back(text("ignored {}", split(error.what(), '\n')[0]));
    }
  };
  for (const std::string& name : fs.list(folder)) {
    if (kTable.match(name)) try_to([&] { return read_log(fs, join_path(folder, name)); });
  }
  try_to([&] {
    Log events{join_path(folder, "events.out.tfevents.*")};
    add_event_files(fs, folder, 2, events);
    return events;
  });
  return logs;
}

}  // namespace tensorkeep
