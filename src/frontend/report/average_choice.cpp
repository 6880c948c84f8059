#include "frontend/report/average_choice.h"

#include <algorithm>
#include <cmath>

#include "conventions/file_names.h"
#include "formats/step_names.h"
#include "frontend/report/run_facts.h"
#include "io/paths.h"
#include "tasks/output_format.h"
#include "tensorkeep/core/error.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

bool is_after_divergence(const RunFacts& run, std::size_t index) {
  const Entry& entry = run.listing.entries[index];
  for (std::size_t i = 0; i < run.divergences.size(); ++i) {
    const std::optional<Divergence>& divergence = run.divergences[i];
    if (!divergence) continue;
    const Curve& curve = run.curves.curves[i];
    if (curve.saves.contains(index) && curve.saves.at(index).x >= divergence->x) return true;
    if (curve.axis == "step" && entry.counts == Counts::kSteps && static_cast<double>(entry.step) > divergence->x)
      return true;
  }
  return false;
}

/// Best first, or newest first.
std::vector<Entry> first_choices(Listing& listing, const std::optional<Ranking>& ranking, const Context& context) {
  if (!ranking) {
    std::vector<Entry> last = choose_last(listing, kSavesAveraged, context);
    std::ranges::reverse(last);
    return last;
  }
  if (ranking->order(listing.entries).empty()) return {};
  return choose_best(listing, kSavesAveraged, {ranking->metric, ranking->mode}, context).entries;
}

std::string ending_of_output(FileSystem& fs, const Listing& listing, const Entry& entry) {
  try {
    if (listing.training.is_ours) {
      const std::string ending = ending_for_trainer(read_file(fs, join_path(entry.path, kManifestName)));
      return ending.empty() ? "/" : ending;
    }
    const Save save = survey(fs, entry);
    const bool is_one_file = !save.is_folder && save.parts.size() == 1 && save.parts[0].file == entry.name;
    return is_one_file && names_a_file(entry.name) ? ending_of(entry.name) : "/";
  } catch (const Error&) {
    // It has just been pruned. A folder can hold any model.
    return "/";
  }
}

}  // namespace

/// Within a quarter of the way from the best back to the run's first score, or within 5%.
bool is_near_best(const RunFacts& run, double score) {
  if (!run.ranking || !run.best) return false;
  const double best = run.ranking->score(run.listing.entries[*run.best]).value_or(NAN);
  double first = best;
  for (auto entry = run.listing.entries.rbegin(); entry != run.listing.entries.rend(); ++entry) {
    if (const auto own = run.ranking->score(*entry); own && std::isfinite(*own)) first = *own;
  }
  return score == best || std::fabs(score - best) <= std::max(std::fabs(first - best) / 4, std::fabs(best) / 20);
}

AverageChoice choose_average(const RunFacts& run, Listing by_headers, const Context& context) {
  Listing healthy = run.listing;
  healthy.entries.clear();
  for (std::size_t i = 0; i < run.listing.entries.size(); ++i) {
    const Entry& entry = run.listing.entries[i];
    // If even the best is not finite, none is. The model may then hold an infinite constant.
    const bool is_finite = entry.finite || (run.best && !run.listing.entries[*run.best].finite);
    if (is_finite && !is_after_divergence(run, i)) healthy.entries.push_back(entry);
  }
  AverageChoice choice{.is_by_score = run.ranking.has_value(), .entries = first_choices(healthy, run.ranking, context)};
  if (const std::optional<Ranking>& ranking = run.ranking) {
    std::erase_if(choice.entries,
                  [&](const Entry& entry) { return !is_near_best(run, ranking->score(entry).value_or(NAN)); });
  }
  if (choice.entries.empty()) return choice;
  std::vector<Entry> by_command = first_choices(by_headers, run.ranking, context);
  by_command.resize(std::min(by_command.size(), choice.entries.size()));
  choice.must_be_named = !std::ranges::equal(by_command, choice.entries, {}, &Entry::path, &Entry::path);
  choice.ending = ending_of_output(*context.fs, run.listing, choice.entries[0]);
  if (!choice.is_by_score) std::ranges::reverse(choice.entries);
  return choice;
}

}  // namespace tensorkeep
