#include "trainers/logs/cells.h"

#include <algorithm>
#include <array>

#include "containers/csv.h"
#include "core/limits.h"
#include "core/pattern.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

inline std::string_view without_padding(std::string_view cell) {
  while (!cell.empty() && (cell.front() == ' ' || cell.front() == '\t')) cell.remove_prefix(1);
  while (!cell.empty() && (cell.back() == ' ' || cell.back() == '\t')) cell.remove_suffix(1);
  return cell;
}

/// The "0.25" of "tensor(0.25, device='cuda:0')" or "np.float32(0.25)". Any other cell as it is.
std::string_view without_scalar_type(std::string_view cell) {
  if (!cell.ends_with(')') || !(cell.starts_with("tensor(") || cell.starts_with("np.float"))) return cell;
  cell.remove_prefix(cell.find('(') + 1);
  return cell.substr(0, cell.find_first_of(",)"));
}

/// The quick way, for a number without groups of digits.
std::optional<double> ungrouped_number(std::string_view cell, bool decimal_comma) {
  if (!decimal_comma) return parse_double(cell);
  std::array<char, 40> dotted{};
  if (cell.size() > dotted.size() || cell.find('.') != std::string_view::npos) return std::nullopt;
  std::ranges::replace_copy(cell, dotted.begin(), ',', '.');
  return parse_double({dotted.data(), cell.size()});
}

std::optional<double> grouped_number(std::string_view spelled, NumberStyle style) {
  static const Pattern kGrouped(R"([-+]?[1-9]\d{0,2}(([, '_]|\xe2\x80\xaf)\d{3})+(\.\d+)?$)");
  static const Pattern kGroupedByDots(R"([-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$)");
  static const Pattern kOutOf(R"((\d+)\s*/\s*\d+$)");
  constexpr std::string_view kMinusSign = "\xe2\x88\x92";
  std::string cell = replace_all(spelled, kMinusSign, "-");
  if (style.is_count) {
    if (const auto part = kOutOf.match(cell)) return parse_double((*part)[1]);
  }
  if (style.decimal_comma) {
    if (kGroupedByDots.match(cell)) std::erase(cell, '.');
    cell = replace_all(cell, ",", ".");
  }
  if (kGrouped.match(cell)) {
    if (!style.is_count && std::ranges::count(cell, ',') == 1 && !contains(cell, "."))
      fail("{} may have a decimal or a thousands comma\n  hint: save the numbers with a decimal point", quote(cell));
    std::erase_if(cell, [](char c) { return !contains("0123456789.+-", {&c, 1}); });
  }
  return parse_double(cell);
}

}  // namespace

bool CellSplitter::add_line(std::string_view line) {
  if (open_lines_.empty() && split_in_place(line)) return true;
  if (open_lines_.size() == limits::kLinesOfRow) fail("a quote is still open after {} lines", limits::kLinesOfRow);
  open_lines_.emplace_back(line);
  // An open quote draws this empty line into the row.
  open_lines_.emplace_back();
  std::size_t last_line = 0;
  unquoted_cells_ = read_row(open_lines_, last_line, separator_);
  open_lines_.pop_back();
  if (last_line == open_lines_.size()) return false;
  open_lines_.clear();
  cells_.assign(unquoted_cells_.begin(), unquoted_cells_.end());
  return true;
}

/// The quick way, which copies nothing. Returns false for all but simple quotes, and for no-break spaces.
bool CellSplitter::split_in_place(std::string_view line) {
  if (line.find('\xc2') != std::string_view::npos) return false;
  cells_.clear();
  for (std::size_t start = 0; start <= line.size();) {
    std::size_t end = start;
    while (end < line.size() && line[end] != separator_) ++end;
    std::string_view cell = without_padding(line.substr(start, end - start));
    if (cell.starts_with('"')) {
      const std::size_t opening = line.find('"', start);
      const std::size_t closing = line.find('"', opening + 1);
      if (closing == std::string_view::npos) return false;
      end = closing + 1;
      if (end < line.size() && line[end] != separator_) return false;
      cell = without_padding(line.substr(opening + 1, closing - opening - 1));
    }
    // A run of spaces is one separator.
    if (separator_ != ' ' || !cell.empty()) cells_.push_back(cell);
    start = end + 1;
  }
  return true;
}

bool is_blank_cell(std::string_view cell) {
  constexpr std::array<std::string_view, 9> kBlanks = {"na",     "n/a", "#n/a",         "none",        "null",
                                                       "no log", "?",   "\xe2\x80\x93", "\xe2\x80\x94"};
  if (cell.find_first_not_of('-') == std::string_view::npos) return true;
  const bool starts_with_digit = cell[0] >= '0' && cell[0] <= '9';
  if (starts_with_digit || cell.size() > 6) return false;
  return std::ranges::find(kBlanks, lower(cell)) != kBlanks.end();
}

bool shows_decimal_comma(std::string_view cell) {
  static const Pattern kDecimalComma(R"([-+]?(0,\d+|[\d.]+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?\s*%?$)");
  return contains(cell, ",") && kDecimalComma.match(cell);
}

std::optional<double> number_in_cell(std::string_view cell, NumberStyle style) {
  if (const auto plain = ungrouped_number(cell, style.decimal_comma)) return plain;
  cell = without_scalar_type(cell);
  // A spreadsheet marks text so.
  if (cell.starts_with('\'')) cell.remove_prefix(1);
  const bool is_percent = cell.ends_with('%');
  if (is_percent) cell = without_padding(cell.substr(0, cell.size() - 1));
  std::optional<double> value = ungrouped_number(cell, style.decimal_comma);
  if (!value) value = grouped_number(cell, style);
  if (value && is_percent) *value /= 100;
  return value;
}

}  // namespace tensorkeep
