// Reads the rows of a table whose layout is known.

#include <algorithm>

#include "core/pattern.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/cells.h"
#include "trainers/logs/decimal.h"
#include "trainers/logs/table_layout.h"
#include "trainers/stored_values.h"

namespace tensorkeep {
namespace {

/// Rows that give one place two scores are a resumed training if that happens once. If it keeps happening, they measure
/// different things.
class RepeatedRows {
 public:
  /// Returns false if the metric already has another score in this very row.
  bool add(const LogRow& row, const LogRow::Score& score) {
    if (score.metric >= metrics_.size()) metrics_.resize(score.metric + 1);
    History& history = metrics_[score.metric];
    const bool differs = history.value != score.value && !std::isnan(score.value);
    if (history.line == row.line) return !differs;
    if (history.place != place_) {
      ++history.places;
    } else if (differs && ++history.repeats == 2) {
      history.example_lines = {history.line, row.line};
    }
    history.place = place_;
    history.line = row.line;
    history.value = score.value;
    return true;
  }

  void start_row(const LogRow& row) {
    const std::int64_t step = row.step.value_or(kNone);
    const std::int64_t epoch = row.epoch.value_or(kNone);
    if (step == step_ && epoch == epoch_ && row.checkpoint == checkpoint_) return;
    ++place_;
    step_ = step;
    epoch_ = epoch;
    if (checkpoint_ != row.checkpoint) checkpoint_ = row.checkpoint;
  }

  void report(LogSink& sink) const {
    for (MetricId metric = 0; metric < metrics_.size(); ++metric) {
      const History& history = metrics_[metric];
      if (history.repeats < 2 || 2 * history.repeats < history.places) continue;
      sink.doubt(metric, text("lines {} and {} both give {} for one step or epoch\n  hint: add a column that names "
                              "each kind of row",
                              history.example_lines.first, history.example_lines.second, quote(sink.name_of(metric))));
    }
  }

 private:
  static constexpr std::int64_t kNone = INT64_MIN;

  struct History {
    std::size_t place = 0;
    std::size_t line = 0;
    double value = 0;
    std::size_t places = 0;
    std::size_t repeats = 0;
    std::pair<std::size_t, std::size_t> example_lines;
  };

  std::vector<History> metrics_;
  /// Goes up whenever a row's step, epoch or checkpoint is not that of the row before.
  std::size_t place_ = 0;
  std::int64_t step_ = kNone;
  std::int64_t epoch_ = kNone;
  std::string checkpoint_;
};

class TableReader final : public LineReader {
 public:
  TableReader(TableLayout layout, LogSink& sink)
      : layout_(std::move(layout)), sink_(sink), splitter_(layout_.separator) {
    for (std::size_t c = 0; c < layout_.header.size(); ++c) {
      if (layout_.header[c].empty()) continue;
      const Column column = column_of(layout_.header[c]);
      if (column == Column::kScore) {
        score_columns_.push_back(c);
      } else {
        place_columns_.emplace_back(c, Field{.column = column});
      }
    }
  }

  void read(std::string_view line, std::size_t number) override {
    if (number <= layout_.header_line || !splitter_.add_line(line)) return;
    const Cells& cells = splitter_.cells();
    row_.start(number);
    read_place(cells);
    if (!row_.step && !row_.epoch && is_header_again(cells)) return;
    // Totals and notes below the table have no step.
    if (!row_.is_placed()) return;
    refuse_extra_cells(cells);
    repeated_rows_.start_row(row_);
    const std::vector<Field>& fields = fields_for_kind_of(cells);
    for (const std::size_t c : score_columns_) {
      if (c < cells.size() && !cells[c].empty()) read_score(cells[c], c, fields[c].metric);
    }
    sink_.add(row_);
  }

  void finish() override {
    // Of an epoch's batches, the last is the one that its checkpoint follows.
    static const Pattern kBatch(R"((?i)batch(es|[\W_]*(no|nr|num|idx|index|id))?$)");
    const auto counts_batches = [](const std::string& name) { return kBatch.match(name).has_value(); };
    if (std::ranges::none_of(layout_.header, counts_batches)) repeated_rows_.report(sink_);
  }

 private:
  void read_place(const Cells& cells) {
    for (const auto& [c, field] : place_columns_) {
      if (c >= cells.size()) continue;
      if (const double plain = short_decimal(cells[c], decimal_mark_); !std::isnan(plain)) {
        row_.add(field, plain);
      } else if (is_blank_cell(cells[c])) {
        continue;
      } else if (const auto count = number_in_cell(cells[c], {layout_.decimal_comma, true})) {
        row_.add(field, *count);
      } else if (field.column == Column::kCheckpoint) {
        row_.checkpoint = file_name_of(cells[c]);
      }
    }
  }

  /// Throws Error for a header with other columns.
  bool is_header_again(const Cells& cells) const {
    const Row names(cells.begin(), cells.end());
    if (!is_table_header(names, layout_.separator)) return false;
    const auto filled = [](Row row) {
      std::erase(row, "");
      return row;
    };
    if (filled(names) != filled(layout_.header)) fail("line {} starts a second table, with other columns", row_.line);
    return true;
  }

  void refuse_extra_cells(const Cells& cells) const {
    for (std::size_t c = layout_.header.size(); c < cells.size(); ++c) {
      if (cells[c].empty()) continue;
      fail("line {} has {} cells, but the header has {}\n  hint: are decimal commas unquoted?", row_.line, cells.size(),
           layout_.header.size());
    }
  }

  /// Rows that share their columns are told apart by their kind: the "loss" of a "val" row is "val_loss".
  const std::vector<Field>& fields_for_kind_of(const Cells& cells) {
    if (layout_.kind_columns.empty() && !fields_by_prefix_.empty()) return fields_by_prefix_.begin()->second;
    prefix_.clear();
    for (const std::size_t c : layout_.kind_columns) {
      if (c < cells.size() && !cells[c].empty()) prefix_.append(cells[c]).append("_");
    }
    std::vector<Field>& fields = fields_by_prefix_[prefix_];
    if (fields.empty()) {
      fields.resize(layout_.header.size());
      for (const std::size_t c : score_columns_) fields[c] = sink_.field(prefix_ + layout_.header[c]);
    }
    return fields;
  }

  void read_score(std::string_view cell, std::size_t column, MetricId metric) {
    LogRow::Score score{metric, short_decimal(cell, decimal_mark_)};
    if (std::isnan(score.value)) {
      const std::optional<double> value = unusual_score(cell, column, metric);
      if (!value) return;
      score.value = *value;
    }
    row_.scores.push_back(score);
    if (!repeated_rows_.add(row_, score)) {
      sink_.doubt(metric,
                  text("line {}: two columns are named {}, and they differ", row_.line, quote(layout_.header[column])));
    }
  }

  std::optional<double> unusual_score(std::string_view cell, std::size_t column, MetricId metric) {
    if (is_blank_cell(cell)) return std::nullopt;
    if (layout_.holds_text[column]) return parse_double(cell);
    try {
      if (const auto value = number_in_cell(cell, {layout_.decimal_comma})) return value;
      // The sample may have held whole numbers only.
      if (shows_decimal_comma(cell)) {
        if (const auto value = number_in_cell(cell, {.decimal_comma = true})) return value;
      }
      sink_.doubt(metric, text("line {}: {} in the column {} is not a number", row_.line, quote(cell),
                               quote(layout_.header[column])));
    } catch (const Error& doubt) {
      sink_.doubt(metric, text("line {}: {}", row_.line, doubt.what()));
    }
    return std::nullopt;
  }

  TableLayout layout_;
  LogSink& sink_;
  CellSplitter splitter_;
  char decimal_mark_ = layout_.decimal_comma ? ',' : '.';
  std::vector<std::pair<std::size_t, Field>> place_columns_;
  std::vector<std::size_t> score_columns_;
  ByName<std::vector<Field>> fields_by_prefix_;
  std::string prefix_;
  RepeatedRows repeated_rows_;
  LogRow row_;
};

}  // namespace

std::unique_ptr<LineReader> table_reader(const Sample& sample, LogSink& sink) {
  std::optional<TableLayout> layout = find_table_layout(sample);
  if (!layout) return nullptr;
  return std::make_unique<TableReader>(std::move(*layout), sink);
}

}  // namespace tensorkeep
