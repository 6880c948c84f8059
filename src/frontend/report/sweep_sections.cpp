#include "frontend/report/sweep_sections.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "frontend/report/commands.h"
#include "frontend/report/html.h"
#include "frontend/report/run_sections.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/sweep.h"

namespace tensorkeep {
namespace {

struct Standings {
  /// By the index of each run that has a score by the metric that ranks them all.
  std::map<std::size_t, Entry> best;
  Ranking ranking;
  /// Why there are none.
  std::string problem;

  double score(std::size_t run) const { return ranking.score(best.at(run)).value_or(NAN); }
};

Standings standings_of(const std::vector<RunFacts>& runs, const ReportOptions& options, const Context& context) {
  std::vector<Listing> listings;
  std::ranges::transform(runs, std::back_inserter(listings), &RunFacts::listing);
  Standings standings;
  try {
    const std::vector<Best> each = Sweep(std::move(listings), context).best_of_each(1, options.criterion);
    for (std::size_t run = 0; run < each.size(); ++run) {
      standings.ranking = each[run].ranking;
      if (!each[run].entries.empty()) standings.best[run] = each[run].entries[0];
    }
    if (standings.best.empty()) standings.problem = "no complete checkpoint has a score that is a number";
  } catch (const Error& error) {
    standings.problem = error.what();
  }
  return standings;
}

std::string row_of_run(const RunFacts& run, std::size_t index, const Standings& standings, bool is_first) {
  std::string row = text(R"(<td class="left"><label><input type="checkbox" checked data-run="{0}">)"
                         R"(<span class="swatch" data-run="{0}"></span>{1}</label></td>)",
                         index, html::escaped(run.name));
  const auto best = standings.best.find(index);
  if (best == standings.best.end()) {
    row += html::cell("") + html::cell("");
  } else {
    row +=
        html::cell(text("{:.5g}", standings.score(index)), is_first ? "best" : "") + html::cell(place_of(best->second));
  }
  row += html::cell(run.latest() ? place_of(*run.latest()) : "none");
  row += html::cell(std::to_string(run.count_whole())) + html::cell(human_size(run.bytes));
  const bool has_diverged = std::ranges::any_of(run.divergences, [](const auto& one) { return one.has_value(); });
  return row + html::cell(has_diverged ? "diverged" : "", "left damaged");
}

/// Runs that score much worse than the first would spoil it.
std::string about_soup(const std::vector<RunFacts>& runs, const Standings& standings, const RunFacts& first,
                       const ReportOptions& options) {
  std::vector<std::string> near;
  for (const auto& scored : standings.best) {
    if (is_near_best(first, standings.score(scored.first))) near.push_back(runs[scored.first].path);
  }
  if (near.size() < 2) {
    const std::string command = average_command(first, options);
    return command.empty()
               ? ""
               : html::message("No other run scores nearly as well. To use that one:", "") + html::command(command);
  }
  const bool are_all = near.size() == runs.size();
  const std::string which = are_all ? "each run" : text("the {} runs that score nearly as well", near.size());
  return html::message(text("If they began from the same weights, to average the best of {}:", which), "") +
         html::command(soup_command(near, first, options));
}

}  // namespace

void give_short_names(std::vector<RunFacts>& runs) {
  for (RunFacts& run : runs) run.name = without_suffix(without_credentials(run.path), "/");
  while (contains(runs[0].name, "/")) {
    const std::string start = runs[0].name.substr(0, runs[0].name.find('/') + 1);
    if (!std::ranges::all_of(runs, [&](const RunFacts& run) { return run.name.starts_with(start); })) break;
    for (RunFacts& run : runs) run.name.erase(0, start.size());
  }
}

std::string summary_of_sweep(const std::vector<RunFacts>& runs, const ReportOptions& options, const Context& context) {
  const Standings standings = standings_of(runs, options, context);
  std::vector<std::size_t> order(runs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](std::size_t a, std::size_t b) {
    if (!standings.best.contains(a) || !standings.best.contains(b))
      return standings.best.contains(a) && !standings.best.contains(b);
    return standings.ranking.better(standings.score(a), standings.score(b));
  });
  std::vector<std::string> rows;
  std::uint64_t bytes = 0;
  for (const std::size_t run : order) {
    rows.push_back(row_of_run(runs[run], run, standings, rows.empty()));
    bytes += runs[run].bytes;
  }
  const std::string metric = standings.best.empty() ? "score" : standings.ranking.metric;
  const std::string headings = html::heading_cell("Run", "left") + html::heading_cell("Best " + metric) +
                               html::heading_cell("At") + html::heading_cell("Latest save") +
                               html::heading_cell("Saves") + html::heading_cell("On disk") + html::heading_cell("");
  const std::string table = html::table("runs", headings, rows);
  const std::string disk = text("All saves take {}.", human_size(bytes));
  if (standings.best.empty())
    return table + html::message(text("No save is best: {}. {}", standings.problem, disk), "");
  const RunFacts& first = runs[order[0]];
  const std::string best = text("The best save is {} of {}. {}", standings.best.at(order[0]).name, first.name, disk);
  return table + html::message(best, "") + about_soup(runs, standings, first, options);
}

std::string details_of_sweep(const std::vector<RunFacts>& runs, const ReportOptions& options) {
  std::string details = "<h2>Each run</h2>\n";
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const std::string name = html::escaped(runs[i].name);
    details += text(R"(<details data-name="{0}"><summary><span class="swatch" data-run="{1}"></span>{0}</summary>)"
                    "\n{2}{3}</details>\n",
                    name, i, summary_of(runs[i], options), details_of(runs[i], options, " of " + name));
  }
  return details;
}

}  // namespace tensorkeep
