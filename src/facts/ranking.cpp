#include "tensorkeep/facts/ranking.h"

#include <cmath>

namespace tensorkeep {

std::optional<double> Ranking::score(const Entry& entry) const {
  const auto found = entry.metrics.find(metric);
  return found == entry.metrics.end() || std::isnan(found->second) ? std::nullopt : std::optional(found->second);
}

std::vector<std::size_t> Ranking::order(const std::vector<Entry>& entries) const {
  std::vector<std::pair<double, std::size_t>> scored;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (const auto value = score(entries[i])) scored.emplace_back(mode == Mode::kMin ? -*value : *value, i);
  }
  std::ranges::sort(scored, std::greater());
  std::vector<std::size_t> indices;
  indices.reserve(scored.size());
  for (const auto& one : scored) indices.push_back(one.second);
  return indices;
}

}  // namespace tensorkeep
