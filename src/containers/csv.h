#pragma once

#include <string>
#include <vector>

namespace tensorkeep {

using Row = std::vector<std::string>;

/// Splits the row that starts at `index` into trimmed cells, and steps over the further lines that a quoted cell takes.
Row read_row(const std::vector<std::string>& lines, std::size_t& index, char separator);

}  // namespace tensorkeep
