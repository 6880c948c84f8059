#include "containers/csv.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep {

Row read_row(const std::vector<std::string>& lines, std::size_t& index, char separator) {
  Row cells(1);
  bool quoted = false;
  for (;; cells.back() += ' ') {
    const std::string& line = lines[index];
    for (std::size_t i = 0; i < line.size(); ++i) {
      const bool doubled = quoted && line[i] == '"' && i + 1 < line.size() && line[i + 1] == '"';
      if (doubled) {
        cells.back() += line[++i];
      } else if (line[i] == '"' && (quoted || trim(cells.back()).empty())) {
        quoted = !quoted;
      } else if (line[i] != separator || quoted) {
        cells.back() += line[i];
      } else if (separator != ' ' || !cells.back().empty()) {
        cells.emplace_back();
      }
    }
    if (!quoted || index + 1 == lines.size()) break;
    ++index;
  }
  for (std::string& cell : cells) cell = trim(replace_all(cell, "\xc2\xa0", " "));
  return cells;
}

}  // namespace tensorkeep
