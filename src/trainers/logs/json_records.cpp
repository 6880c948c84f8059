#include <cmath>

#include "containers/json.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"
#include "trainers/state_file.h"

namespace tensorkeep {

std::optional<Value> as_json(std::string_view content) {
  content = trim(content);
  if (!content.starts_with('{') && !content.starts_with('[')) return std::nullopt;
  try {
    return parse_json(content);
  } catch (const DamagedError&) {
    return std::nullopt;
  }
}

void read_json_record(const Value& object, LogRecord& record) {
  // "81.5%" or "0,25"; but not "1,234", whose comma may group thousands.
  static const Pattern kSpelledScore(R"((?![1-9]\d{0,2},\d{3}$)(\d+(?:[.,]\d+)?) ?(%)?$)");
  visit(object, [&](const Value& value, const std::string& path) {
    const std::string name = path.starts_with("metrics/") ? path.substr(8) : path;
    if (value.is_number()) record.add(name, value.number());
    if (!value.is(Value::Kind::kString)) return value.is(Value::Kind::kMap);
    if (const auto number = parse_double(value.str())) {
      record.add(name, *number);
    } else if (column_of(name) == Column::kCheckpoint) {
      record.checkpoint = stored_name(value.str());
    } else if (const auto spelled = kSpelledScore.match(value.str())) {
      const double score = parse_double(replace_all((*spelled)[1], ",", ".")).value_or(NAN);
      record.add(name, (*spelled)[2].empty() ? score : score / 100);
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

std::vector<LogRecord> read_json_document(const Value& document) {
  std::vector<LogRecord> records;
  const Value& list = document.is(Value::Kind::kList) ? document : document["log_history"];
  for (const Value& object : list.items())
    read_json_record(object, records.emplace_back(LogRecord{.line = records.size() + 1}));
  for (const auto& [name, column] : list.is_null() ? document.entries() : Value().entries()) {
    for (std::size_t i = 0; column.is(Value::Kind::kList) && i < column.items().size(); ++i) {
      if (i == records.size()) records.push_back({.line = i + 1});
      if (column.item(i).is_number()) records[i].add(name.str(), column.item(i).number());
    }
  }
  for (std::size_t i = 0; list.is_null() && i < records.size(); ++i) {
    if (!records[i].is_placed()) records[i].epoch = static_cast<std::int64_t>(i);
  }
  return records;
}

}  // namespace tensorkeep
