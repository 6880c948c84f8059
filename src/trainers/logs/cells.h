#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The cells of a table, as people and spreadsheets save them.

namespace tensorkeep {

using Cells = std::vector<std::string_view>;

/// Cuts lines into trimmed cells.
class CellSplitter {
 public:
  explicit CellSplitter(char separator) : separator_(separator) {}

  /// Returns false if a quoted cell goes on in the next line. Throws Error if it goes on for too long.
  bool add_line(std::string_view line);
  /// Of the row that the last line ended. Valid as long as that line is, and until the next call.
  const Cells& cells() const { return cells_; }

 private:
  bool split_in_place(std::string_view line);

  char separator_;
  Cells cells_;
  std::vector<std::string> open_lines_;
  std::vector<std::string> unquoted_cells_;
};

/// Empty, or a way of saying so: "-", "n/a", "null".
bool is_blank_cell(std::string_view cell);
/// Whether only a decimal mark explains the comma, as in "0,25" but not in "1,250".
bool shows_decimal_comma(std::string_view cell);

struct NumberStyle {
  bool decimal_comma = false;
  /// A count may be written "3/10", and its commas group thousands.
  bool is_count = false;
};

/// Reads "0.25", "25%", "0,25", "1 000" and "tensor(0.25)". Throws Error for a score such as "1,250".
std::optional<double> number_in_cell(std::string_view cell, NumberStyle style);

}  // namespace tensorkeep
