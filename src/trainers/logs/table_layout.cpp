#include "trainers/logs/table_layout.h"

#include <algorithm>
#include <set>

#include "core/pattern.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/cells.h"

namespace tensorkeep {
namespace {

/// A title and a few notes may stand above the header.
constexpr std::size_t kLatestHeader = 50;

/// The rows below a header. There are none if a header with other columns comes first: that is the real one.
std::vector<Row> rows_below(const Sample& sample, const TableLayout& layout) {
  std::vector<Row> rows;
  for (std::size_t index = layout.header_line; index < sample.size(); ++index) {
    Row cells = read_row(sample, index, layout.separator);
    if (cells == layout.header || std::ranges::all_of(cells, &std::string::empty)) continue;
    if (rows.empty() && is_table_header(cells, layout.separator)) break;
    // Any line of words, such as "saving checkpoint", could be a header with spaces.
    if (rows.empty() && layout.separator == ' ' && cells.size() > layout.header.size()) break;
    cells.resize(layout.header.size());
    rows.push_back(std::move(cells));
  }
  return rows;
}

bool has_placed_row(const TableLayout& layout, const std::vector<Row>& rows) {
  for (std::size_t c = 0; c < layout.header.size(); ++c) {
    const Column column = column_of(layout.header[c]);
    if (column == Column::kScore) continue;
    for (const Row& cells : rows) {
      if (is_blank_cell(cells[c])) continue;
      if (column == Column::kCheckpoint || number_in_cell(cells[c], {layout.decimal_comma, true})) return true;
    }
  }
  return false;
}

/// Whether most of what a column of scores has is not numbers.
bool is_text_column(const TableLayout& layout, const std::vector<Row>& rows, std::size_t column) {
  if (layout.header[column].empty() || column_of(layout.header[column]) != Column::kScore) return false;
  std::size_t numbers = 0;
  std::size_t texts = 0;
  for (const Row& cells : rows) {
    const std::string& cell = cells[column];
    if (is_blank_cell(cell)) continue;
    // Read as a count, it is never in doubt; but "3/10" is no score.
    if (!contains(cell, "/") && number_in_cell(cell, {layout.decimal_comma, true})) {
      ++numbers;
    } else {
      ++texts;
    }
  }
  return texts > numbers;
}

/// Whether a column names kinds of row, such as data sets: its values come again and again, unlike times or notes,
/// and differ between rows of one step.
bool tells_rows_apart(const TableLayout& layout, const std::vector<Row>& rows, std::size_t column) {
  std::vector<std::size_t> place_columns = layout.kind_columns;
  for (std::size_t c = 0; c < layout.header.size(); ++c) {
    if (column_of(layout.header[c]) != Column::kScore) place_columns.push_back(c);
  }
  std::map<Row, std::set<std::string>> by_place;
  std::set<std::string> values;
  for (const Row& cells : rows) {
    if (cells[column].empty()) continue;
    Row place;
    for (const std::size_t c : place_columns) place.push_back(cells[c]);
    by_place[place].insert(cells[column]);
    values.insert(cells[column]);
  }
  const auto shared = std::ranges::count_if(by_place, [](const auto& one) { return one.second.size() > 1; });
  return 2 * values.size() <= rows.size() && shared > 0 && 2 * shared >= std::ssize(by_place);
}

void describe_columns(const std::vector<Row>& rows, TableLayout& layout) {
  for (std::size_t c = 0; c < layout.header.size(); ++c) {
    layout.holds_text.push_back(is_text_column(layout, rows, c));
    if (layout.kind_columns.empty() && names_kind_of_row(lower(layout.header[c]))) layout.kind_columns.push_back(c);
  }
  for (std::size_t c = 0; c < layout.header.size(); ++c) {
    if (layout.holds_text[c] && tells_rows_apart(layout, rows, c)) layout.kind_columns.push_back(c);
  }
}

bool has_column_of_numbers(const TableLayout& layout) {
  for (std::size_t c = 0; c < layout.header.size(); ++c) {
    if (column_of(layout.header[c]) == Column::kScore && !layout.holds_text[c]) return true;
  }
  return false;
}

std::optional<TableLayout> layout_with_header_at(const Sample& sample, std::size_t index, char separator) {
  if (!contains(sample[index], {&separator, 1}) || sample[index].starts_with('{')) return std::nullopt;
  TableLayout layout{.separator = separator, .header = read_row(sample, index, separator)};
  layout.header_line = index + 1;
  // NumPy's savetxt writes the header as a comment.
  if (separator == ' ' && layout.header[0] == "#") layout.header.erase(layout.header.begin());
  if (!is_table_header(layout.header, separator)) return std::nullopt;
  const std::vector<Row> rows = rows_below(sample, layout);
  // One cell such as "0,25" shows that the comma is the decimal mark throughout.
  layout.decimal_comma =
      std::ranges::any_of(rows, [](const Row& cells) { return std::ranges::any_of(cells, shows_decimal_comma); });
  if (!has_placed_row(layout, rows)) return std::nullopt;
  describe_columns(rows, layout);
  if (separator == ' ' && !has_column_of_numbers(layout)) return std::nullopt;
  return layout;
}

}  // namespace

bool names_kind_of_row(std::string_view name) {
  return name == "split" || name == "phase" || name == "mode" || name == "stage";
}

bool is_table_header(const Row& cells, char separator) {
  const auto is_filled = [](const std::string& cell) { return !cell.empty(); };
  const auto places_rows = [](const std::string& cell) { return column_of(cell) != Column::kScore; };
  const auto is_name = [&](const std::string& cell) {
    static const Pattern kWord(R"(([A-Za-z][\w./@%()-]*)?$)");
    if (parse_double(cell) || cell.size() >= 100 || cell.find_first_of("'={}") != std::string::npos) return false;
    return separator != ' ' || kWord.match(cell);
  };
  return std::ranges::count_if(cells, is_filled) >= 2 && std::ranges::all_of(cells, is_name) &&
         std::ranges::any_of(cells, places_rows);
}

std::optional<TableLayout> find_table_layout(const Sample& sample) {
  for (const char separator : {'\t', ';', ',', '|', ' '}) {
    for (std::size_t index = 0; index < std::min(sample.size(), kLatestHeader); ++index) {
      if (auto layout = layout_with_header_at(sample, index, separator)) return layout;
    }
  }
  return std::nullopt;
}

}  // namespace tensorkeep
