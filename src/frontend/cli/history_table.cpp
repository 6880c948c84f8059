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

constexpr std::size_t kMostMetricColumns = 6;

std::vector<std::string> headings_with(const std::vector<std::string>& metrics) {
  std::vector<std::string> headings{">STEP", "SAVED (UTC)", ">SIZE"};
  for (const std::string& metric : metrics) headings.push_back(">" + metric);
  headings.insert(headings.end(), {"STATUS", "NAME"});
  return headings;
}

std::vector<std::string> row_of(const Entry& entry, const std::vector<std::string>& metrics, std::string_view status,
                                FileSystem& fs) {
  const bool is_gone = entry.is_only_recorded() || entry.state == State::kMissing;
  std::vector<std::string> row{std::to_string(entry.step), utc_time(entry.time),
                               is_gone ? "" : human_size(stored_size(fs, entry))};
  for (const std::string& metric : metrics)
    row.push_back(entry.metrics.contains(metric) ? brief(entry.metrics.at(metric)) : "");
  row.push_back(text("{}{}{}{}", status, entry.pinned ? ", pinned" : "", entry.finite ? "" : ", not finite",
                     entry.resumable || entry.state == State::kRemoved ? "" : ", model only"));
  row.push_back(entry.state == State::kLogged ? "" : entry.name);
  return row;
}

}  // namespace

void print_history(const Listing& listing, const std::optional<Ranking>& ranking, FileSystem& fs) {
  const std::vector<std::string> metrics = leading_metrics(listing, ranking, kMostMetricColumns);
  Table table(headings_with(metrics));
  const auto best = best_index(listing, ranking);
  for (std::size_t i = 0; i < listing.entries.size(); ++i) {
    const Entry& entry = listing.entries[i];
    table.add(row_of(entry, metrics, i == best ? "best" : name_of(entry.state), fs));
  }
  table.print();
  for (const std::string& metric : metrics) {
    if (const std::string line = sparkline(listing, metric); !line.empty()) print(line);
  }
  if (!listing.unmatched.empty()) say(listing.unmatched.begin()->second);
}

void print_history(const SweepHistory& history, FileSystem& fs) {
  const std::vector<std::string> metrics = history.metrics(kMostMetricColumns);
  std::vector<std::string> headings = headings_with(metrics);
  headings.insert(headings.begin(), "RUN");
  Table table(headings);
  for (const auto& [listing, ranking] : history.runs) {
    const auto best = best_index(listing, ranking);
    for (std::size_t i = 0; i < listing.entries.size(); ++i) {
      const Entry& entry = listing.entries[i];
      const std::string_view within_run = i == best ? "best of run" : name_of(entry.state);
      std::vector<std::string> row = row_of(entry, metrics, entry.path == history.best ? "best" : within_run, fs);
      row.insert(row.begin(), listing.folder);
      table.add(std::move(row));
    }
  }
  table.print();
  for (const auto& [listing, ranking] : history.runs) {
    if (const std::string line = ranking ? sparkline(listing, ranking->metric) : ""; !line.empty())
      print(text("{}  {}", printable(listing.folder), line));
    if (!listing.unmatched.empty()) say(listing.unmatched.begin()->second);
  }
}

}  // namespace tensorkeep::cli
