#pragma once

#include "containers/csv.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {

/// How a table is written, as far as its first rows show.
struct TableLayout {
  char separator = ',';
  Row header;
  /// The number, from 1, of the header's last line.
  std::size_t header_line = 0;
  bool decimal_comma = false;
  /// For each column, whether it holds text, such as times or notes, and not scores.
  std::vector<bool> holds_text;
  /// The columns that say what kind a row is: "train" or "val", or the name of a data set.
  std::vector<std::size_t> kind_columns;
};

/// Nothing unless some early line is a header with a step, epoch or checkpoint column, and a row below fills that.
std::optional<TableLayout> find_table_layout(const Sample& sample);

bool is_table_header(const Row& cells, char separator);
/// Whether a field of this name tells training's rows from validation's.
bool names_kind_of_row(std::string_view name);

}  // namespace tensorkeep
