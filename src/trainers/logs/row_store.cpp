#include "trainers/logs/row_store.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace tensorkeep {
namespace {

/// Adds the rows that stand for a group of neighbours, in their order.
void add_extremes(std::span<const RowStore::Row> group, std::vector<RowStore::Row>& kept) {
  const RowStore::Row* lowest = nullptr;
  const RowStore::Row* highest = nullptr;
  const RowStore::Row* not_finite = nullptr;
  for (const RowStore::Row& row : group) {
    if (!std::isfinite(row.value)) {
      if (!not_finite) not_finite = &row;
      continue;
    }
    if (!lowest || row.value < lowest->value) lowest = &row;
    if (!highest || row.value > highest->value) highest = &row;
  }
  for (const RowStore::Row& row : group) {
    if (&row == lowest || &row == highest || &row == not_finite) kept.push_back(row);
  }
}

/// The groups are equally long in the log, so rows that were thinned out before are not thinned further than new ones.
std::vector<RowStore::Row> thinned(const std::vector<RowStore::Row>& rows, std::size_t most) {
  constexpr std::size_t kMostKeptOfGroup = 3;
  const std::uint64_t first = rows.front().number;
  const std::uint64_t group_length = (rows.back().number - first) / (most / kMostKeptOfGroup) + 1;
  const auto group_of = [&](const RowStore::Row& row) { return (row.number - first) / group_length; };
  std::vector<RowStore::Row> kept = {rows.front()};
  const auto last = rows.end() - 1;
  for (auto start = rows.begin() + 1; start != last;) {
    const auto end = std::find_if(start, last, [&](const auto& row) { return group_of(row) != group_of(*start); });
    add_extremes({start, end}, kept);
    start = end;
  }
  kept.push_back(rows.back());
  return kept;
}

}  // namespace

void RowStore::add(MetricId metric, const Row& row) {
  if (metric >= metrics_.size()) metrics_.resize(metric + 1);
  metrics_[metric].rows.push_back(row);
  if (++size_ > most_rows_) make_room();
}

void RowStore::make_room() {
  constexpr std::size_t kShortestThinned = 16;
  std::size_t longest = 0;
  for (const Metric& metric : metrics_) longest = std::max(longest, metric.rows.size());
  const std::size_t wanted_size = most_rows_ / 4 * 3;
  for (std::size_t most = longest / 4 * 3; size_ > wanted_size && most >= kShortestThinned; most = most / 4 * 3) {
    for (Metric& metric : metrics_) {
      if (metric.rows.size() <= most) continue;
      size_ -= metric.rows.size();
      metric = {.rows = thinned(metric.rows, most), .is_thinned = true};
      size_ += metric.rows.size();
    }
  }
  // There are very many metrics, and all are short.
  if (size_ > wanted_size) most_rows_ = 2 * size_;
}

}  // namespace tensorkeep
