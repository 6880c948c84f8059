#include "frontend/cli/history_table.h"

#include <cmath>

#include "frontend/cli/terminal.h"
#include "tasks/history.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {
namespace {

std::string sparkline(const Listing& listing, const std::string& metric) {
  constexpr std::size_t kWidest = 60;
  std::vector<double> values;
  for (const Entry& entry : listing.entries) {
    const auto score = entry.metrics.find(metric);
    if (score != entry.metrics.end() && std::isfinite(score->second) && entry.state != State::kAbandoned)
      values.push_back(score->second);
  }
  if (values.empty()) return "";
  const auto [low, high] = std::ranges::minmax(values);
  const std::size_t width = std::min(values.size(), kWidest);
  std::string line;
  for (std::size_t i = 0; i < width; ++i) {
    const double value = values[width > 1 ? i * (values.size() - 1) / (width - 1) : 0];
    line += std::string_view("▁▂▃▄▅▆▇█")
                .substr(3 * (high > low ? std::lround(7 * (value / 2 - low / 2) / (high / 2 - low / 2)) : 3), 3);
  }
  return text("{}  {}  {:.6g} to {:.6g}", printable(metric), line, values.front(), values.back());
}

}  // namespace

void print_history(const Listing& listing, const std::optional<Ranking>& ranking, FileSystem& fs) {
  constexpr std::size_t kMostColumns = 6;
  const std::vector<std::string> metrics = leading_metrics(listing, ranking, kMostColumns);
  std::vector<std::string> headings{">STEP", "SAVED (UTC)", ">SIZE"};
  for (const std::string& metric : metrics) headings.push_back(">" + metric);
  headings.insert(headings.end(), {"STATUS", "NAME"});
  Table table(headings);
  const auto best = best_index(listing, ranking);
  for (std::size_t i = 0; i < listing.entries.size(); ++i) {
    const Entry& entry = listing.entries[i];
    std::vector<std::string> row{
        std::to_string(entry.step), utc_time(entry.time),
        entry.state == State::kRemoved || entry.state == State::kMissing ? "" : human_size(stored_size(fs, entry))};
    for (const std::string& metric : metrics)
      row.push_back(entry.metrics.contains(metric) ? brief(entry.metrics.at(metric)) : "");
    row.push_back(text("{}{}{}{}", i == best ? "best" : name_of(entry.state), entry.pinned ? ", pinned" : "",
                       entry.finite ? "" : ", not finite",
                       entry.resumable || entry.state == State::kRemoved ? "" : ", model only"));
    row.push_back(entry.name);
    table.add(std::move(row));
  }
  table.print();
  for (const std::string& metric : metrics) {
    if (const std::string line = sparkline(listing, metric); !line.empty()) print(line);
  }
  if (!listing.unmatched.empty()) say(listing.unmatched.begin()->second);
}

}  // namespace tensorkeep::cli
