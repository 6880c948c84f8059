#include "tensorkeep/runs/logs/log.h"

#include <cmath>
#include <filesystem>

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

/// Follows headings such as "Validation", which say what the scores on the lines below them are of.
class Sections {
 public:
  explicit Sections(const std::vector<std::string>& lines)
      : recur_(std::ranges::count_if(lines, [](const std::string& line) { return !held_out(line).empty(); }) > 1) {}

  void end() { split_.clear(); }

  /// Returns whether the line is a heading.
  bool start(std::string_view line) {
    static const Pattern kTraining(R"((?i)\W*train(ing)?( (results?|phase|set|metrics))?\W*$)");
    std::string split = held_out(line);
    if (split.empty() && !kTraining.match(line)) return false;
    split_ = std::move(split);
    place_.reset();
    return true;
  }

  void read(std::string_view line, LogRecord& record) {
    const LogRecord blank = record;
    read_pairs(line, record);
    if (split_.empty()) return;
    if (record.is_placed()) {
      // A heading is for one step, unless it is the only one: that may stand over a whole list.
      const Place place{record.epoch, record.step};
      if (!recur_ || place_.value_or(place) != place) return end();
      place_ = place;
    }
    record = blank;
    read_pairs(text("[{}] {}", split_, line), record);
  }

 private:
  using Place = std::pair<std::optional<std::int64_t>, std::optional<std::int64_t>>;

  static std::string held_out(std::string_view line) {
    static const Pattern kHeldOut(
        R"((?i)\W*(?|(val|valid|validation|dev)|(eval)(?:uation)?|(test)(?:ing)?)(?: (?:results?|phase|set|metrics))?\W*$)");
    const auto found = line.size() < 200 ? kHeldOut.match(line) : std::nullopt;
    return found ? lower((*found)[1]) : "";
  }

  bool recur_;
  std::string split_;
  std::optional<Place> place_;
};

bool has_scores(const LogRecord& record) { return !record.metrics.empty() || !record.doubts.empty(); }

/// A score's name with the words around it that tell it from another: "[valid] loss: 0.3" must not take the place of
/// "[train] loss: 0.2", nor "best loss: 0.1" that of either.
std::string qualified(std::string name, std::string_view before, std::string_view after) {
  static const Pattern kSplitWord(R"((?i)(?<![\w/.-])(train|training|val|valid|validation|dev|eval|test)(?![\w/.-]))");
  static const Pattern kSplitAfter(R"((?i) ?\((train|training|val|valid|validation|dev|eval|test)\))");
  static const Pattern kSplitFirst(R"((?i)(train|training|val|valid|validation|dev|eval|test)([_/-]|$))");
  static const Pattern kBest(R"((?i)(?<![a-z])best(?: so far)?[ :]+$)");
  if (!kSplitFirst.match(name)) {
    const auto words = kSplitWord.find_all(before);
    const auto word = kSplitAfter.match(after);
    if (word || !words.empty()) name = text("{}_{}", lower((word ? *word : words.back())[1]), name);
  }
  return kBest.search(before) ? "best_" + name : name;
}

/// Text, in which any line may also be a JSON object.
void parse_lines(const std::vector<std::string>& lines, Log& log) {
  static const Pattern kEpochHeading(R"((?i)\W*epoch\W{1,3}(\d+)(\s*(/|of)\s*\d+)?\W*$)");
  static const Pattern kAthenaLine(
      R"(epoch: \d+\s+loss: [\d.]+\s+(\w*Accuracy|AverageLoss): |global_steps: \d+\s+learning_rate)");
  static const Pattern kSaving(R"(saving model in\s*:\s*(\S+))");
  std::optional<std::int64_t> heading;
  Sections sections(lines);
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const std::string_view line = trim(lines[i]);
    LogRecord record{.line = i + 1};
    const auto object = line.starts_with("{\"") ? as_json(line) : std::nullopt;
    if (object) {
      read_json_record(*object, record);
    } else if (line.size() > kLongestTextLine || sections.start(line)) {
      continue;
    } else if (const auto epoch = kEpochHeading.match(line)) {
      heading = parse_int((*epoch)[1]);
      sections.end();
    } else if (const auto saving = kSaving.search(line); saving && !log.records.empty()) {
      log.records.back().saved_in = base_name(folder_of((*saving)[1]));
    } else {
      sections.read(line, record);
      log.from_athena = log.from_athena || (record.is_placed() && kAthenaLine.search(line));
      // Keras prints "Epoch 3/10", and the scores on a line of their own.
      const auto is_quality = [](const auto& score) { return mode_from_name(score.first).has_value(); };
      const bool has_score =
          std::ranges::any_of(record.metrics, is_quality) || std::ranges::any_of(record.doubts, is_quality);
      if (!record.is_placed() && has_score && !contains(lower(line), "test")) record.epoch = heading;
    }
    // An object whose scores are all null still shows which epochs there are.
    if (record.is_placed() && (object || has_scores(record))) log.records.push_back(std::move(record));
  }
  if (std::ranges::none_of(log.records, has_scores)) log.records.clear();
}

void add_event_files(FileSystem& fs, const std::string& folder, int depth, Log& log) {
  static const Pattern kSplit(R"((train|eval|val|valid|validation|dev|test)(_\w+)?$)");
  static const Pattern kCheckpointFolder(R"((checkpoint|ckpt|step|epoch)[\w=-]*\d$|variables$)");
  const std::string own_name = base_name(spelled_out(folder));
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
      R"re((?ix) (?<![\w.]) ((?:(?:train|training|val|valid|validation|dev|eval|test|global)\ )? [a-z](?:[\w/@.]|-(?=[a-z]))*?)
           (?: ['"]?\s*[:=]\s*(?:tensor\(|np\.float\d+\(|['"\[])?\s* | (\s+\[?) )
           ([-+]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[-+]?\d+)?|nan|[-+]?inf) (%)? (?![\w:]|\.\d|-\d))re");
  Metrics on_this_line;
  for (const auto& pair : kPair.find_all(line)) {
    std::string name = replace_all(pair[1], " ", "_");
    // In "INFO-epoch: 3" the hyphen only separates.
    if (std::string last = name.substr(name.rfind('-') + 1);
        column_of(name) == Column::kScore && column_of(last) != Column::kScore)
      name = std::move(last);
    const bool is_score = column_of(name) == Column::kScore;
    // With only a space between them, the word must be one that a number is expected after.
    if (!pair[2].empty() && is_score && !mode_from_name(name)) continue;
    const std::size_t start = pair[0].data() - line.data();
    if (is_score) name = qualified(name, line.substr(0, start), line.substr(start + pair[0].size()));
    // A comma groups thousands in a count, and is the decimal mark in a score.
    const auto number = parse_double(replace_all(pair[3], ",", is_score ? "." : ""));
    if (!number) continue;
    const double value = pair[4].empty() ? *number : *number / 100;
    record.add(name, value);
    const double first = on_this_line.emplace(name, value).first->second;
    if (is_score && first != value && !(std::isnan(first) && std::isnan(value)))
      record.doubts[name] = text("line {} gives {} twice, as {} and as {}", record.line, quote(name), first, value);
  }
  for (const auto& doubt : record.doubts) record.metrics.erase(doubt.first);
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
      bytes += line.size() + 32;
      if (bytes > kLongestLog) fail("the log is over the limit of {}", human_size(kLongestLog));
      lines.emplace_back(line);
    });
    with_context(path, [&] {
      const auto document = bytes < limits::kHeaderBytes ? as_json(join(lines, "\n")) : std::nullopt;
      if (document) log.records = records_from_document(*document);
      if (!log.records.empty()) return;
      if (auto rows = read_table(lines)) log.records = *std::move(rows);
      if (log.records.empty()) parse_lines(lines, log);
    });
  }
  if (log.records.empty())
    fail(
        "{}: no scores with a step or an epoch were found\n  hint: a table needs a \"step\" or \"epoch\" column; text "
        "needs lines like \"epoch: 3 loss: 0.25\"",
        path);
  return log;
}

FoundLogs find_logs(FileSystem& fs, const std::string& folder) {
  static const Pattern kTable(R"((?i)(metrics|history|(train(ing)?[_-]?)?log|training)\.(csv|tsv|jsonl)$)");
  FoundLogs found;
  const auto try_to = [&](const auto& read) {
    try {
      if (Log log = read(); !log.records.empty()) found.logs.push_back(std::move(log));
    } catch (const IoError&) {
      throw;
    } catch (const Error& error) {
      found.problems.emplace_back(split(error.what(), '\n')[0]);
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
  return found;
}

std::string spelled_out(const std::string& folder) {
  const std::string name = base_name(folder);
  if (is_url(folder) || (name != "." && name != "..")) return folder;
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::canonical(folder, error);
  return error ? folder : whole.string();
}

}  // namespace tensorkeep
