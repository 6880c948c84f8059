#include "frontend/report/run_sections.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "frontend/report/charts.h"
#include "frontend/report/commands.h"
#include "frontend/report/html.h"
#include "frontend/report/retention_section.h"
#include "io/paths.h"
#include "tasks/history.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

std::vector<std::string> names_with(const RunFacts& run, Standing standing) {
  std::vector<std::string> names;
  for (std::size_t i = 0; i < run.saves.size(); ++i) {
    if (run.saves[i].standing == standing) names.push_back(run.listing.entries[i].name);
  }
  return names;
}

/// Empty if it has not diverged.
std::string divergence_of(const RunFacts& run) {
  constexpr std::size_t kSignsShown = 3;
  std::vector<std::string> signs;
  if (const Entry* latest = run.latest(); latest && !latest->finite)
    signs.push_back(text("the weights of {} are not finite", latest->name));
  for (const std::optional<Divergence>& divergence : run.divergences) {
    if (divergence) signs.push_back(divergence->description);
  }
  if (signs.size() > kSignsShown + 1) {
    signs[kSignsShown] = text("{} more curves are marked", signs.size() - kSignsShown);
    signs.resize(kSignsShown + 1);
  }
  return signs.empty() ? "" : text("The training has diverged: {}.", join(signs, "; "));
}

/// Empty if there is none.
std::string leak_of(const RunFacts& run) {
  std::vector<std::uint64_t> resident;
  std::ranges::transform(run.memory, std::back_inserter(resident), &MemorySample::resident);
  const std::optional<SteadyGrowth> growth = steady_growth(resident);
  if (!growth) return "";
  return text("Memory grows steadily, by {} an epoch. {}", human_size(growth->bytes_an_epoch),
              run.memory[growth->sample].growth);
}

std::string tiles_of(const RunFacts& run) {
  const Entry* latest = run.latest();
  std::string tiles = html::tile("Latest save", latest ? place_of(*latest) : "none");
  const Entry* best = run.best ? &run.listing.entries[*run.best] : nullptr;
  if (best && run.ranking) {
    const double score = run.ranking->score(*best).value_or(NAN);
    tiles += html::tile("Best " + run.ranking->metric, text("{:.5g} at {}", score, place_of(*best)), "best");
  } else {
    tiles += html::tile("Best", best ? best->name : "none", best ? "best" : "");
  }
  const std::size_t pruned = run.count(Standing::kPruned);
  tiles += html::tile("Saves", text("{} kept{}", run.count_whole(), pruned ? text(", {} pruned", pruned) : ""));
  tiles += html::tile("On disk", human_size(run.bytes));
  return text(R"(<div class="tiles">{}</div>)"
              "\n",
              tiles);
}

std::string about_best(const RunFacts& run) {
  std::string said = "No save is best:";
  if (run.best) said = text("The best save is {}", run.listing.entries[*run.best].name);
  if (run.ranking)
    said += text(", with the {} {}", run.ranking->mode == Mode::kMin ? "lowest" : "highest", run.ranking->metric);
  std::vector<std::string> notes = run.about_best;
  for (std::string& note : notes) note = replace_all(note, run.listing.folder + ": ", "");
  if (run.best) {
    std::string paragraphs = html::message(said + ".", "");
    for (const std::string& note : notes) paragraphs += html::message(text("Note: {}.", note));
    return paragraphs;
  }
  // The reason comes after what was passed over.
  std::ranges::reverse(notes);
  return html::message(text("{} {}.", said, join(notes, "; ")), "");
}

std::string about_average(const RunFacts& run, const ReportOptions& options) {
  const AverageChoice& average = run.average;
  if (average.entries.empty()) return "";
  const std::string_view which = average.is_by_score ? "best" : "last";
  const std::size_t count = average.entries.size();
  std::string lead = count == 1 ? text("To export the {} save", which) : text("To average the {} {}", count, which);
  if (average.must_be_named) lead += " that can be used";
  const bool has_left_some = average.is_by_score && count < std::min(kSavesAveraged, run.count(Standing::kKept) + 1);
  lead += has_left_some ? " (the others score much worse):" : ":";
  return html::message(lead, "") + html::command(average_command(run, options));
}

std::string disk_section(const RunFacts& run) {
  std::uint64_t apart = 0;
  std::uint64_t state = 0;
  std::uint64_t unusable = 0;
  for (std::size_t i = 0; i < run.saves.size(); ++i) {
    apart += run.saves[i].bytes;
    state += run.saves[i].state_bytes;
    if (!run.listing.entries[i].usable()) unusable += run.saves[i].bytes;
  }
  if (apart == 0) return "";
  const auto share = [&](std::uint64_t bytes) { return 100 * static_cast<double>(bytes) / static_cast<double>(apart); };
  std::string said = text("The saves take {}.", human_size(run.bytes));
  if (!run.listing.other_models.empty()) said += text(" That includes {}.", some_of(run.listing.other_models));
  if (apart > run.bytes) said += text(" They share files; apart they would take {}.", human_size(apart));
  if (const Entry* latest = run.latest())
    said += text(" The latest has {}.", human_size(run.saves[latest - run.listing.entries.data()].bytes));
  if (share(state) >= 1)
    said += text(" {:.0f}% is in files of training state, which only a resume needs.", share(state));
  if (unusable > 0) said += text(" {} is in saves that are not whole, or not of this training.", human_size(unusable));
  return "<h2>Disk</h2>\n" + html::message(said, "");
}

std::string status_of(const Entry& entry, Standing standing) {
  std::string status(mark_of(standing));
  if (standing == Standing::kBeingWritten) status = "being written";
  if (standing == Standing::kOther) status = entry.unfinished ? "unfinished" : name_of(entry.state);
  if (entry.pinned) status += ", pinned";
  if (!entry.resumable) status += ", model only";
  return status;
}

std::string row_of_save(const Entry& entry, const SaveFacts& save, const std::vector<std::string>& metrics) {
  std::string row = html::cell(std::to_string(entry.step));
  row += html::cell(status_of(entry, save.standing), text("left {}", mark_of(save.standing)));
  for (const std::string& metric : metrics)
    row += html::cell(entry.metrics.contains(metric) ? text("{:.6g}", entry.metrics.at(metric)) : "");
  row += html::cell(human_size(save.bytes)) + html::cell(utc_time(entry.time));
  row += text(R"(<td class="left">{})", html::escaped(entry.name));
  if (!entry.problem.empty() && save.standing != Standing::kBeingWritten) {
    const std::string problem = replace_all(first_line_of(entry.problem), folder_of(entry.path) + "/", "");
    row += text(R"(<div class="problem">{}</div>)", html::escaped(problem));
  }
  return row + "</td>";
}

std::string saves_section(const RunFacts& run, const std::string& id) {
  constexpr std::size_t kMostColumns = 20;
  std::vector<std::string> metrics = leading_metrics(run.listing, run.ranking, SIZE_MAX);
  std::string notes;
  if (metrics.size() > kMostColumns) {
    notes += html::message(text("The curves have {} more metrics than this table.", metrics.size() - kMostColumns));
    metrics.resize(kMostColumns);
  }
  if (run.unread > 0)
    notes += html::message(text("The tensors of {} have yet to be checked.", count_of(run.unread, "save")));
  std::vector<std::string> rows;
  for (std::size_t i = run.saves.size(); i-- > 0;) {
    const Entry& entry = run.listing.entries[i];
    if (!entry.is_only_recorded()) rows.push_back(row_of_save(entry, run.saves[i], metrics));
  }
  if (rows.empty()) return "";
  const bool counts_epochs = run.listing.entries.back().counts == Counts::kEpochs;
  std::string headings = html::heading_cell(counts_epochs ? "Epoch" : "Step") + html::heading_cell("Status", "left");
  for (const std::string& metric : metrics) headings += html::heading_cell(metric);
  headings += html::heading_cell("Size") + html::heading_cell("Saved (UTC)") + html::heading_cell("Name", "left");
  return "<h2>Saves</h2>\n" + notes + html::table("saves" + id, headings, rows);
}

std::string movement_section(const Movement& movement, const std::string& id) {
  constexpr std::size_t kMostLayers = 15;
  constexpr std::string_view kHeading = "<h2>Layers that moved most</h2>\n";
  std::map<std::string, double> totals;
  double largest = 0;
  for (const Movement::Interval& interval : movement.intervals) {
    for (const auto& [layer, change] : interval.layers) {
      totals[layer] += std::isfinite(change) ? change : 0;
      if (std::isfinite(change)) largest = std::max(largest, change);
    }
  }
  const std::string problem = movement.problem.empty() ? "" : html::message(movement.problem);
  if (totals.empty()) return problem.empty() ? "" : text("{}{}", kHeading, problem);
  std::vector<std::pair<std::string, double>> layers(totals.begin(), totals.end());
  std::ranges::stable_sort(layers, std::greater(), &std::pair<std::string, double>::second);
  layers.resize(std::min(layers.size(), kMostLayers));

  std::string headings = html::heading_cell("Layer", "left");
  for (const Movement::Interval& interval : movement.intervals)
    headings += html::heading_cell(text("{} → {}", interval.from, interval.to));
  std::vector<std::string> rows;
  for (const auto& layer : layers) {
    std::string& row = rows.emplace_back(html::cell(layer.first, "left"));
    for (const Movement::Interval& interval : movement.intervals) {
      const auto found = interval.layers.find(layer.first);
      if (found == interval.layers.end() || !std::isfinite(found->second)) {
        row += html::cell("–");
        continue;
      }
      row += text(R"html(<td style="background: rgb(42 111 208 / {:.2f})">{:.3g}%</td>)html",
                  largest > 0 ? 0.55 * found->second / largest : 0, 100 * found->second);
    }
  }
  const std::string lead =
      text("Each layer's change, relative to the size of its weights: the top {} of {}.", layers.size(), totals.size());
  return text("{}{}{}{}", kHeading, html::message(lead), problem, html::table("layers" + id, headings, rows));
}

}  // namespace

std::string place_of(const Entry& entry) {
  if (entry.counts == Counts::kSteps) return text("step {}", entry.step);
  return entry.counts == Counts::kEpochs ? text("epoch {}", entry.step) : entry.name;
}

std::string alerts_of(const RunFacts& run, const std::string& prefix) {
  std::vector<std::string> alerts = {divergence_of(run), leak_of(run)};
  if (const auto damaged = names_with(run, Standing::kDamaged); !damaged.empty())
    alerts.push_back(text("Damaged: {}.", some_of(damaged)));
  alerts.insert(alerts.end(), run.listing.losses.begin(), run.listing.losses.end());
  std::string paragraphs;
  for (const std::string& alert : alerts) {
    if (!alert.empty()) paragraphs += html::message(prefix + alert, "alert");
  }
  return paragraphs;
}

std::string summary_of(const RunFacts& run, const ReportOptions& options) {
  if (run.listing.entries.empty()) return html::message("There is no save yet.", "");
  return tiles_of(run) + about_best(run) + about_average(run, options);
}

std::string details_of(const RunFacts& run, const ReportOptions& options, const std::string& id) {
  std::set<std::string> said(run.listing.losses.begin(), run.listing.losses.end());
  std::string notes;
  for (const auto* list : {&run.listing.notes, &run.curves.notes}) {
    for (const std::string& note : *list) {
      if (said.insert(note).second) notes += html::message(note);
    }
  }
  return (notes.empty() ? "" : "<h2>Notes</h2>\n" + notes) + retention_section(run, options, id) + disk_section(run) +
         saves_section(run, id) + movement_section(run.movement, id);
}

}  // namespace tensorkeep
