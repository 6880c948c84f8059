#include "containers/csv.h"
#include "containers/json.h"
#include "io/lines.h"
#include "io/paths.h"
#include "tensorkeep/inference/networks/network.h"
#include "tensorkeep/inference/speech/decoder.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {
namespace {

/// The cells between tabs, semicolons, commas or spaces. Beside the first two, a comma is a decimal point.
Row score_cells(const std::string& line) {
  const char separator = contains(line, ";") ? ';' : contains(line, "\t") ? '\t' : contains(line, ",") ? ',' : ' ';
  std::size_t index = 0;
  Row cells = read_row({line}, index, separator);
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
  for (std::string& cell : cells) cell = replace_all(replace_all(cell, ",", "."), "−", "-");
  return cells;
}

/// pandas names the columns 0, 1, 2 and so on.
bool counts_up(std::span<const std::string> cells) {
  for (std::size_t i = 0; i < cells.size(); ++i) {
    if (cells[i] != std::to_string(i)) return false;
  }
  return cells.size() > 2;
}

/// A title is mostly words, and a header may name some labels by digits. A frame with a bad cell is neither.
bool is_heading(const Row& cells) {
  const auto numbers =
      std::ranges::count_if(cells, [](const std::string& cell) { return parse_double(cell).has_value(); });
  return 2 * numbers <= std::ssize(cells) || counts_up(std::span(cells).subspan(cells[0].empty() ? 1 : 0));
}

void add_frame(Matrix& scores, const std::vector<float>& frame) {
  if (scores.rows++ == 0) scores.columns = frame.size();
  if (frame.size() != scores.columns)
    fail("it has {}, but those before it have {}", count_of(frame.size(), "number"), scores.columns);
  scores.values.insert(scores.values.end(), frame.begin(), frame.end());
}

Matrix scores_in_table(const std::vector<std::string>& lines) {
  Matrix scores;
  bool has_index = false;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    Row cells = score_cells(lines[i]);
    if (cells.empty()) continue;
    if (scores.rows == 0 && is_heading(cells)) {
      has_index = cells[0].empty();
      continue;
    }
    // pandas numbers the rows too, in a column without a name.
    if (has_index && cells[0] == std::to_string(scores.rows)) cells.erase(cells.begin());
    with_context(text("line {}", i + 1), [&] {
      std::vector<float> frame;
      for (const std::string& cell : cells) {
        const auto number = parse_double(cell);
        if (!number) fail("{} is not a number", quote(cell));
        frame.push_back(static_cast<float>(*number));
      }
      add_frame(scores, frame);
    });
  }
  return scores;
}

/// Rows may lie in a batch of one.
void add_json_rows(Matrix& scores, const Value& list) {
  if (!list.is_sequence()) fail("scores are a list of rows, each a list of numbers");
  const auto is_batch = [](const Value& item) { return item.items().size() > 1 && item.item(0).is_sequence(); };
  if (!list.items().empty() && list.item(0).is_sequence()) {
    if (list.items().size() > 1 && is_batch(list.item(0))) fail("it holds the scores of several recordings");
    for (const Value& row : list.items()) add_json_rows(scores, row);
    return;
  }
  with_context(text("row {}", scores.rows + 1), [&] {
    std::vector<float> frame;
    for (const Value& number : list.items()) frame.push_back(static_cast<float>(number.number()));
    add_frame(scores, frame);
  });
}

Matrix scores_in_json(const Value& rows) {
  Matrix scores;
  add_json_rows(scores, rows);
  return scores;
}

Matrix scores_in_array(const Checkpoint& arrays) {
  if (arrays.tensors.size() != 1) fail("it holds {}, and scores are one", count_of(arrays.tensors.size(), "array"));
  const Shape& shape = arrays.tensors[0].shape;
  if (shape.size() < 2 || std::count_if(shape.begin(), shape.end() - 1, [](std::int64_t size) { return size > 1; }) > 1)
    fail("its shape is {}, and scores are [frames, labels]", to_string(shape));
  return matrix_of(arrays.tensors[0]);
}

}  // namespace

Matrix read_scores(const std::string& path, const Context& context) {
  return with_context(path, [&] {
    const std::string extension = extension_of(path);
    const bool is_table = extension == ".csv" || extension == ".tsv" || extension == ".txt";
    Matrix scores = is_table               ? scores_in_table(read_lines(*context.fs, path))
                    : extension == ".json" ? scores_in_json(parse_json(context.fs->read(path)))
                                           : scores_in_array(open(path, context));
    if (scores.columns == 0) fail("it holds no rows of numbers");
    const auto odd = std::ranges::find_if(scores.values, [](float score) { return !(score < HUGE_VALF); });
    if (odd != scores.values.end())
      fail("row {} of the scores holds NaN or infinity", (odd - scores.values.begin()) / scores.columns + 1);
    return scores;
  });
}

}  // namespace tensorkeep
