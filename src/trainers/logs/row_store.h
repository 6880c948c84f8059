#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "trainers/logs/row.h"

namespace tensorkeep {

/// The rows of a log, for drawing. Past its limit it thins out the longest metrics. Of neighbouring rows it then keeps
/// the lowest, the highest and one that is not finite, so that no spike and no NaN is lost from the picture.
class RowStore {
 public:
  struct Row {
    /// Its place among the log's rows, from 1.
    std::uint64_t number = 0;
    std::optional<std::int64_t> step;
    std::optional<std::int64_t> epoch;
    double value = 0;
  };

  struct Metric {
    std::vector<Row> rows;
    bool is_thinned = false;
  };

  explicit RowStore(std::size_t most_rows) : most_rows_(most_rows) {}

  void add(MetricId metric, const Row& row);
  /// By MetricId. Those past the end have no rows.
  const std::vector<Metric>& metrics() const { return metrics_; }

 private:
  void make_room();

  std::size_t most_rows_;
  std::size_t size_ = 0;
  std::vector<Metric> metrics_;
};

}  // namespace tensorkeep
