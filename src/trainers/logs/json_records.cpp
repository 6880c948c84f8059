// Rows from JSON: whole documents, and JSON Lines.

#include <charconv>

#include "containers/json.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/table_layout.h"
#include "trainers/stored_values.h"

namespace tensorkeep {
namespace {

/// `path` joins the keys of nested objects: "val/loss".
Field json_field(std::string_view path, LogSink& sink) {
  constexpr std::string_view kWrapper = "metrics/";
  if (path.starts_with(kWrapper)) path.remove_prefix(kWrapper.size());
  return sink.field(path);
}

void add_json_string(const Field& field, std::string_view content, LogRow& row) {
  // "81.5%" or "0,25"; but not "1,234", whose comma may group thousands.
  static const Pattern kSpelledScore(R"((?![1-9]\d{0,2},\d{3}$)(\d+(?:[.,]\d+)?) ?(%)?$)");
  if (const auto number = parse_double(content)) {
    row.add(field, *number);
  } else if (field.column == Column::kCheckpoint) {
    row.checkpoint = file_name_of(content);
  } else if (content.ends_with('%') || contains(content, ",")) {
    const auto spelled = kSpelledScore.match(content);
    if (!spelled) return;
    const double score = parse_double(replace_all((*spelled)[1], ",", ".")).value_or(NAN);
    row.add(field, (*spelled)[2].empty() ? score : score / 100);
  }
}

/// Training and validation records that share their keys are told apart by a field: "loss" becomes "val_loss".
void put_kind_before_names(std::string_view kind, LogSink& sink, LogRow& row) {
  if (kind.empty()) return;
  std::string name(kind);
  name += '_';
  for (LogRow::Score& score : row.scores) {
    name.resize(kind.size() + 1);
    score.metric = sink.field(name.append(sink.name_of(score.metric))).metric;
  }
}

/// Reads the objects that loggers write, many times faster than by building a Value. It gives up on the rest, such as
/// escapes in keys.
class JsonLineScanner {
 public:
  JsonLineScanner(std::string_view line, LogSink& sink, LogRow& row) : rest_(line), sink_(sink), row_(row) {}

  bool scan() {
    if (!take('{') || !scan_members("", 0) || !rest_.empty()) return false;
    put_kind_before_names(kind_, sink_, row_);
    return true;
  }

 private:
  static constexpr int kDeepest = 8;

  bool scan_members(std::string_view prefix, int depth) {
    if (take('}')) return true;
    std::string nested_path;
    do {
      const auto key = take_string();
      if (!key || has_escape_ || !take(':')) return false;
      std::string_view path = *key;
      if (depth > 0) path = nested_path.assign(prefix).append("/").append(*key);
      if (!scan_value(path, depth)) return false;
    } while (take(','));
    return take('}');
  }

  bool scan_value(std::string_view path, int depth) {
    if (take('{')) return depth < kDeepest && scan_members(path, depth + 1);
    if (take('[')) return skip_list();
    if (rest_.starts_with('"')) {
      const auto content = take_string();
      if (!content) return false;
      // Such a string is no number, but it may be a path.
      if (has_escape_) return json_field(path, sink_).column != Column::kCheckpoint && !names_kind_of_row(path);
      if (kind_.empty() && names_kind_of_row(path)) kind_ = *content;
      add_json_string(json_field(path, sink_), *content, row_);
      return true;
    }
    // This also reads Python's NaN and Infinity.
    double number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (error != std::errc()) return take_word("null") || take_word("true") || take_word("false");
    rest_.remove_prefix(end - rest_.data());
    row_.add(json_field(path, sink_), number);
    return true;
  }

  bool skip_list() {
    for (std::size_t open = 1; open > 0;) {
      if (rest_.empty()) return false;
      if (rest_.front() == '"') {
        if (!take_string()) return false;
        continue;
      }
      if (rest_.front() == '[') ++open;
      if (rest_.front() == ']') --open;
      rest_.remove_prefix(1);
    }
    return true;
  }

  /// As it is spelled. Sets `has_escape_`.
  std::optional<std::string_view> take_string() {
    if (!take('"')) return std::nullopt;
    has_escape_ = false;
    std::size_t end = 0;
    for (; end < rest_.size() && rest_[end] != '"'; ++end) {
      if (rest_[end] != '\\') continue;
      has_escape_ = true;
      ++end;
    }
    if (end >= rest_.size()) return std::nullopt;
    const std::string_view content = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return content;
  }

  bool take_word(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  /// Steps over spaces, and over the character if it is next.
  bool take(char expected) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(expected)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  std::string_view rest_;
  LogSink& sink_;
  LogRow& row_;
  std::string_view kind_;
  bool has_escape_ = false;
};

/// {"loss": [3, 2], "val_loss": [4, 3]} has the epochs 0 and 1, unless one of its lists says otherwise.
bool read_json_columns(const Value& document, LogSink& sink) {
  std::vector<std::pair<Field, const Value*>> columns;
  std::size_t length = 0;
  for (const auto& [name, column] : document.entries()) {
    if (!column.is(Value::Kind::kList)) continue;
    columns.emplace_back(sink.field(name.str()), &column);
    length = std::max(length, column.items().size());
  }
  LogRow row;
  for (std::size_t i = 0; i < length; ++i) {
    row.start(i + 1);
    for (const auto& [field, column] : columns) {
      if (i < column->items().size() && column->item(i).is_number()) row.add(field, column->item(i).number());
    }
    if (!row.is_placed()) row.epoch = static_cast<std::int64_t>(i);
    sink.add(row);
  }
  return length > 0;
}

}  // namespace

std::optional<Value> as_json(std::string_view content) {
  content = trim(content);
  if (!content.starts_with('{') && !content.starts_with('[')) return std::nullopt;
  try {
    return parse_json(content);
  } catch (const DamagedError&) {
    return std::nullopt;
  }
}

void read_json_object(const Value& object, LogSink& sink, LogRow& row) {
  std::string kind;
  visit(object, [&](const Value& value, const std::string& path) {
    if (value.is_number()) row.add(json_field(path, sink), value.number());
    if (value.is(Value::Kind::kString)) {
      if (kind.empty() && names_kind_of_row(path)) kind = value.str();
      add_json_string(json_field(path, sink), value.str(), row);
    }
    return value.is(Value::Kind::kMap);
  });
  put_kind_before_names(kind, sink, row);
}

bool read_json_line(std::string_view line, LogSink& sink, LogRow& row) {
  if (JsonLineScanner(line, sink, row).scan()) return true;
  row.start(row.line);
  const auto object = as_json(line);
  if (object) read_json_object(*object, sink, row);
  return object.has_value();
}

bool read_json_document(const Value& document, LogSink& sink) {
  const Value& list = document.is(Value::Kind::kList) ? document : document["log_history"];
  if (list.is_null()) return read_json_columns(document, sink);
  LogRow row;
  for (const Value& object : list.items()) {
    row.start(row.line + 1);
    read_json_object(object, sink, row);
    if (row.is_placed()) sink.add(row);
  }
  return !list.items().empty();
}

}  // namespace tensorkeep
