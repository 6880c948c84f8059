#include <cmath>
#include <set>
#include <utility>

#include "containers/csv.h"
#include "core/pattern.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"
#include "trainers/state_file.h"

namespace tensorkeep {
namespace {

/// A title and a few notes may stand above the header.
constexpr std::size_t kLatestHeader = 50;

bool is_header(const Row& cells, char separator) {
  const auto places = [](const std::string& cell) { return column_of(cell) != Column::kScore; };
  const auto is_name = [&](const std::string& cell) {
    static const Pattern kWord(R"(([A-Za-z][\w./@%()-]*)?$)");
    return !parse_double(cell) && cell.size() < 100 && cell.find_first_of("'={}") == std::string::npos &&
           (separator != ' ' || kWord.match(cell));
  };
  return std::ranges::count_if(cells, [](const std::string& cell) { return !cell.empty(); }) >= 2 &&
         std::ranges::any_of(cells, places) && std::ranges::all_of(cells, is_name);
}

bool is_blank(const std::string& cell) {
  static const Pattern kBlank(R"((?i)(|-+|\xe2\x80[\x93\x94]|n/?a|#n/a|none|null|no log|\?)$)");
  return kBlank.match(cell).has_value();
}

/// Rows that give one place two scores are a resumed training if that happens once. If it keeps happening, they measure
/// different things.
void doubt_repeated_rows(std::vector<LogRecord>& records) {
  const auto place = [](const LogRecord& record) { return std::tie(record.step, record.epoch, record.checkpoint); };
  std::map<std::string, const LogRecord*> previous;
  std::map<std::string, std::size_t> places;
  std::map<std::string, std::size_t> repeats;
  std::map<std::string, std::string> doubts;
  for (const LogRecord& record : records) {
    for (const auto& [name, value] : record.metrics) {
      const LogRecord* last = std::exchange(previous[name], &record);
      if (!last || place(*last) != place(record)) {
        ++places[name];
      } else if (last->metrics.at(name) != value && !std::isnan(value) && ++repeats[name] == 2) {
        doubts[name] =
            text("lines {} and {} both give {} for one step or epoch\n  hint: add a column that names each kind of row",
                 last->line, record.line, quote(name));
      }
    }
  }
  for (const auto& [name, doubt] : doubts) {
    if (2 * repeats[name] >= places[name]) records[0].doubts.emplace(name, doubt);
  }
}

class TableReader {
 public:
  TableReader(Row header, std::vector<std::pair<std::size_t, Row>> rows)
      : header_(std::move(header)), rows_(std::move(rows)) {
    // One cell such as "0,25" shows that the comma is the decimal mark throughout.
    static const Pattern kDecimalComma(R"([-+]?(0,\d+|[\d.]+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?\s*%?$)");
    for (const auto& row : rows_) {
      decimal_comma_ = decimal_comma_ || std::ranges::any_of(row.second, [](const std::string& cell) {
                         return contains(cell, ",") && kDecimalComma.match(cell);
                       });
    }
    for (std::size_t c = 0; c < header_.size(); ++c) {
      is_text_.push_back(holds_text(c));
      const std::string name = lower(header_[c]);
      if (name == "split" || name == "phase" || name == "mode" || name == "stage") kinds_.push_back(c);
    }
    kinds_.resize(std::min<std::size_t>(kinds_.size(), 1));
    for (std::size_t c = 0; c < header_.size(); ++c) {
      if (is_text_[c] && tells_rows_apart(c)) kinds_.push_back(c);
    }
  }

  std::vector<LogRecord> read() const {
    std::vector<LogRecord> records;
    for (const auto& [line, cells] : rows_) {
      LogRecord record{.line = line};
      for (std::size_t c = 0; c < std::min(cells.size(), header_.size()); ++c) {
        if (!header_[c].empty() && !is_blank(cells[c])) read_cell(cells, c, record);
      }
      // Totals and notes below the table have no step.
      if (!record.is_placed()) continue;
      if (std::any_of(cells.begin() + static_cast<std::ptrdiff_t>(std::min(cells.size(), header_.size())), cells.end(),
                      [](const auto& cell) { return !cell.empty(); })) {
        fail("line {} has {} cells, but the header has {}\n  hint: are decimal commas unquoted?", line, cells.size(),
             header_.size());
      }
      records.push_back(std::move(record));
    }
    // Of an epoch's batches, the last is the one that its checkpoint follows.
    static const Pattern kBatch(R"((?i)batch(es|[\W_]*(no|nr|num|idx|index|id))?$)");
    if (std::ranges::none_of(header_, [](const std::string& name) { return kBatch.match(name).has_value(); }))
      doubt_repeated_rows(records);
    return records;
  }

 private:
  void read_cell(const Row& cells, std::size_t c, LogRecord& record) const {
    if (const Column column = column_of(header_[c]); column != Column::kScore) {
      const auto count = number(cells[c], true, record.line);
      if (count) record.add(header_[c], *count);
      if (!count && column == Column::kCheckpoint) record.checkpoint = stored_name(cells[c]);
      return;
    }
    const std::string name = prefix(cells) + header_[c];
    try {
      if (const auto value = number(cells[c], false, record.line)) {
        if (const auto other = record.metrics.find(name);
            other != record.metrics.end() && other->second != *value && !std::isnan(*value))
          fail("line {}: two columns are named {}, and they differ", record.line, quote(header_[c]));
        record.add(name, *value);
      } else if (!is_text_[c]) {
        record.doubts[name] =
            text("line {}: {} in the column {} is not a number", record.line, quote(cells[c]), quote(header_[c]));
      }
    } catch (const Error& doubt) {
      record.doubts[name] = doubt.what();
    }
  }

  /// Whether most of what a column of scores has is not numbers.
  bool holds_text(std::size_t c) const {
    if (header_[c].empty() || column_of(header_[c]) != Column::kScore) return false;
    std::ptrdiff_t lead = 0;
    for (const auto& [line, cells] : rows_) {
      if (c >= cells.size() || is_blank(cells[c]) || cells[c] == header_[c]) continue;
      // Read as a count, it is never in doubt; but "3/10" is no score.
      lead += !contains(cells[c], "/") && number(cells[c], true, line) ? -1 : 1;
    }
    return lead > 0;
  }

  /// Whether a column names kinds of row, such as data sets: its values come again and again, unlike times or notes,
  /// and differ between rows of one step.
  bool tells_rows_apart(std::size_t column) const {
    std::vector<std::size_t> place_columns = kinds_;
    for (std::size_t c = 0; c < header_.size(); ++c) {
      if (column_of(header_[c]) != Column::kScore) place_columns.push_back(c);
    }
    std::map<Row, std::set<std::string>> by_place;
    std::set<std::string> values;
    for (const auto& [line, cells] : rows_) {
      if (column >= cells.size() || cells[column].empty() || cells == header_) continue;
      Row place;
      for (const std::size_t c : place_columns) place.push_back(c < cells.size() ? cells[c] : "");
      by_place[place].insert(cells[column]);
      values.insert(cells[column]);
    }
    const auto shared = std::ranges::count_if(by_place, [](const auto& one) { return one.second.size() > 1; });
    return 2 * values.size() <= rows_.size() && shared > 0 && 2 * shared >= std::ssize(by_place);
  }

  /// Rows that share their columns, as those of training and validation may, are told apart by their kind.
  std::string prefix(const Row& cells) const {
    std::string words;
    for (const std::size_t c : kinds_) {
      if (c < cells.size() && !cells[c].empty()) words += cells[c] + "_";
    }
    return words;
  }

  std::optional<double> number(std::string cell, bool is_count, std::size_t line) const {
    static const Pattern kGrouped(R"([-+]?[1-9]\d{0,2}(([, '_]|\xe2\x80\xaf)\d{3})+(\.\d+)?$)");
    static const Pattern kGroupedByDots(R"([-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$)");
    static const Pattern kPrintedScalar(R"((?:tensor|np\.float\d+)\(([^,()]+)(?:,.*)?\)$)");
    static const Pattern kOutOf(R"((\d+)\s*/\s*\d+$)");
    cell = replace_all(cell, "\xe2\x88\x92", "-");
    if (const auto printed = kPrintedScalar.match(cell)) cell = std::string((*printed)[1]);
    if (cell.starts_with('\'')) cell.erase(0, 1);
    const bool percent = cell.ends_with('%');
    if (percent) cell = trim(cell.substr(0, cell.size() - 1));
    if (const auto part = is_count ? kOutOf.match(cell) : std::nullopt) return parse_double((*part)[1]);
    if (decimal_comma_) {
      if (kGroupedByDots.match(cell)) std::erase(cell, '.');
      cell = replace_all(cell, ",", ".");
    }
    if (kGrouped.match(cell)) {
      if (!is_count && std::ranges::count(cell, ',') == 1 && !contains(cell, "."))
        fail("line {}: {} may have a decimal or a thousands comma\n  hint: save the numbers with a decimal point", line,
             quote(cell));
      std::erase_if(cell, [](char c) { return !contains("0123456789.+-", {&c, 1}); });
    }
    const auto value = parse_double(cell);
    return value && percent ? std::optional(*value / 100) : value;
  }

  Row header_;
  std::vector<std::pair<std::size_t, Row>> rows_;
  bool decimal_comma_ = false;
  std::vector<bool> is_text_;
  /// The columns that say what kind a row is.
  std::vector<std::size_t> kinds_;
};

}  // namespace

std::vector<LogRecord> read_table(const std::vector<std::string>& lines) {
  for (const char separator : {'\t', ';', ',', '|', ' '}) {
    for (std::size_t start = 0; start < std::min(lines.size(), kLatestHeader); ++start) {
      if (!contains(lines[start], {&separator, 1}) || lines[start].starts_with('{')) continue;
      std::size_t index = start;
      Row header = read_row(lines, index, separator);
      // NumPy's savetxt writes the header as a comment.
      if (separator == ' ' && header[0] == "#") header.erase(header.begin());
      if (!is_header(header, separator)) continue;
      std::vector<std::pair<std::size_t, Row>> rows;
      while (++index < lines.size()) {
        const std::size_t line = index + 1;
        Row cells = read_row(lines, index, separator);
        // A second header with other columns is the real one, or starts another table.
        if (is_header(cells, separator) && cells != header && rows.empty()) break;
        if (is_header(cells, separator) && cells != header)
          fail("line {} starts a second table, with other columns", line);
        if (std::ranges::any_of(cells, [](const std::string& cell) { return !cell.empty(); }))
          rows.emplace_back(line, std::move(cells));
      }
      if (auto records = TableReader(header, std::move(rows)).read(); !records.empty()) return records;
    }
  }
  return {};
}

}  // namespace tensorkeep
