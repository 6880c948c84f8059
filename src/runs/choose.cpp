#include "tensorkeep/runs/choose.h"

#include <cmath>
#include <set>

#include "conventions/metrics.h"
#include "io/paths.h"
#include "runs/list.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

bool is_trainers_metric(const Listing& listing, const std::string& metric) {
  return metric == listing.metric || essence_of_metric(metric) == essence_of_metric(listing.metric);
}

std::set<std::string> all_metrics(const Listing& listing) {
  std::set<std::string> names;
  for (const auto& entry : listing.unmatched) names.insert(entry.first);
  for (const Entry& entry : listing.entries) {
    for (const auto& score : entry.metrics) names.insert(score.first);
  }
  return names;
}

/// Empty if there is none.
std::string metric_meant_by(const Listing& listing, const std::set<std::string>& names, const std::string& wanted) {
  if (names.contains(wanted)) return wanted;
  const auto only = [&](const auto& fits) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found), fits);
    return found.size() == 1 ? found[0] : "";
  };
  std::string found =
      only([&](const std::string& name) { return essence_of_metric(name) == essence_of_metric(wanted); });
  if (found.empty())
    found = only(
        [&](const std::string& name) { return is_held_out(name) && in_words(name).ends_with("_" + in_words(wanted)); });
  const bool ends_trainers_metric = in_words(listing.metric).ends_with("_" + in_words(wanted));
  if (found.empty() && ends_trainers_metric && names.contains(listing.metric)) found = listing.metric;
  // A score with no name is whatever the user says that it is.
  if (found.empty() && names.size() == 1 && names.contains(std::string(kUnnamedMetric))) found = kUnnamedMetric;
  if (found.empty() && listing.metric_is_unnamed && names.contains(listing.metric)) {
    const bool may_be_its_name = names.size() == 1 && mode_from_name(wanted) == listing.mode;
    if (may_be_its_name || wanted == kUnnamedMetric) found = listing.metric;
  }
  return found;
}

std::string find_metric(const Listing& listing, const std::set<std::string>& names, const std::string& wanted) {
  std::string found = metric_meant_by(listing, names, wanted);
  if (found.empty())
    fail("{}: there is no metric {}\n  hint: it has {}", listing.folder, quote(wanted),
         some_of({names.begin(), names.end()}, 12));
  return found;
}

/// Whether the scores in the names, as in "model-03-0.62.keras", are this metric's, rounded.
bool is_metric_in_names(const Listing& listing, const std::string& metric) {
  constexpr double kRounding = 0.0051;
  std::size_t compared = 0;
  for (const Entry& entry : listing.entries) {
    const auto in_name = entry.metrics.find(std::string(kUnnamedMetric));
    const auto logged = entry.metrics.find(metric);
    if (in_name == entry.metrics.end() || logged == entry.metrics.end()) continue;
    if (!(std::fabs(in_name->second - logged->second) <= kRounding)) return false;
    ++compared;
  }
  return metric != kUnnamedMetric && compared > 1;
}

std::string default_metric(const Listing& listing, const std::set<std::string>& names) {
  if (!listing.metric.empty()) return find_metric(listing, names, listing.metric);
  std::vector<std::string> candidates = quality_metrics(listing);
  const auto is_running_best = [](const std::string& metric) { return in_words(metric).starts_with("best_"); };
  if (!std::ranges::all_of(candidates, is_running_best)) std::erase_if(candidates, is_running_best);
  const auto is_in_names = [&](const std::string& metric) { return is_metric_in_names(listing, metric); };
  if (std::ranges::count_if(candidates, is_in_names) == 1) return *std::ranges::find_if(candidates, is_in_names);
  for (const auto fits : {is_held_out, is_validation}) {
    if (std::ranges::count_if(candidates, fits) == 1) return *std::ranges::find_if(candidates, fits);
  }
  if (candidates.size() == 1) return candidates[0];
  if (candidates.empty()) candidates.assign(names.begin(), names.end());
  fail("{}: it is not clear which metric makes a checkpoint best\n  hint: give --metric one of {}", listing.folder,
       some_of(candidates, 12));
}

void note_passed_over(const Entry& entry, const Context& context) {
  if (entry.state == State::kLeftover && !entry.problem.empty()) context.note(text("passed over {}", entry.problem));
  if (entry.state == State::kIncomplete)
    context.note(text("passed over {}, which is incomplete: {}", entry.name, first_line_of(entry.problem)));
}

/// Whether the question is one that only `named_best` answers.
bool asks_for_named_best(const Listing& listing, const Criterion& criterion) {
  if (listing.named_best.empty() || criterion.mode == Mode::kMax) return false;
  const std::set<std::string> names = all_metrics(listing);
  if (names.empty()) return criterion.metric.empty() || lower(criterion.metric) == "loss";
  return lower(criterion.metric) == "loss" && !names.contains("loss") && listing.mode != Mode::kMin;
}

bool has_save(const std::vector<Entry>& chosen, const Entry& entry) {
  return std::ranges::find(chosen, entry.step, &Entry::step) != chosen.end();
}

/// Whether the run's scores say which of its checkpoints is best.
bool scores_decide(const Listing& listing) {
  try {
    const Ranking ranking = resolve(listing, {});
    return !is_training_loss(ranking.metric) || is_trainers_metric(listing, ranking.metric) ||
           std::ranges::any_of(listing.entries, &Entry::evaluated);
  } catch (const Error&) {
    return false;
  }
}

/// The trainer's "best.pt", if it is whole. It joins the entries if it had no place among them.
std::optional<Entry> take_best_copy(Listing& listing, FileSystem& fs) {
  if (Entry* entry = listing.find(listing.best_copy)) return check(fs, *entry) ? std::optional(*entry) : std::nullopt;
  Entry copy{.name = listing.best_copy, .path = join_path(listing.folder, listing.best_copy), .counts = Counts::kPlace};
  if (!check(fs, copy)) return std::nullopt;
  copy.time = fs.stat(copy.path).value_or(FileInfo()).modified;
  return *listing.entries.insert(listing.entries.begin(), std::move(copy));
}

/// Then its best is among the saves too, under a lasting name.
bool is_scored_by_trainer(const Listing& listing) { return !listing.metric.empty(); }

void note_unscored(const Listing& listing, const std::string& metric, const Context& context) {
  std::set<std::int64_t> unscored;
  for (const Entry& entry : listing.entries) {
    if (entry.usable()) unscored.insert(entry.step);
  }
  for (const Entry& entry : listing.entries) {
    if (entry.usable() && entry.metrics.contains(metric)) unscored.erase(entry.step);
  }
  if (!unscored.empty())
    context.note(text("passed over {} with no {}", count_of(unscored.size(), "checkpoint"), printable(metric)));
}

}  // namespace

std::vector<std::string> quality_metrics(const Listing& listing) {
  std::vector<std::string> names;
  std::ranges::copy_if(all_metrics(listing), std::back_inserter(names), measures_quality);
  return names;
}

bool has_metric(const Listing& listing, const std::string& metric) {
  return !metric_meant_by(listing, all_metrics(listing), metric).empty();
}

std::optional<Mode> direction_of(const Listing& listing, const std::string& metric) {
  const std::optional<Mode> by_name = mode_from_name(metric);
  if (!listing.mode || !is_trainers_metric(listing, metric)) return by_name;
  // A trainer's default direction is easily left in place by mistake. In our own runs the user stated it.
  if (by_name && by_name != listing.mode && !listing.training.is_ours) return std::nullopt;
  return listing.mode;
}

Ranking resolve(const Listing& listing, const Criterion& criterion) {
  const std::set<std::string> names = all_metrics(listing);
  if (names.empty()) {
    fail<NotFoundError>(
        "{}: no checkpoint has a score\n  hint: name a training log with --log, record scores with `tensorkeep score`, "
        "or choose with --last",
        listing.folder);
  }
  const std::string metric =
      criterion.metric.empty() ? default_metric(listing, names) : find_metric(listing, names, criterion.metric);
  if (const auto doubt = listing.unmatched.find(metric); doubt != listing.unmatched.end()) throw Error(doubt->second);
  std::optional<Mode> mode = criterion.mode;
  if (!mode && metric == kUnnamedMetric) mode = mode_from_name(criterion.metric);
  if (!mode) mode = direction_of(listing, metric);
  if (!mode && is_trainers_metric(listing, metric) && listing.mode) {
    fail("{}: the trainer took the {} {} for its best, which goes against that name\n  hint: give --min or --max",
         listing.folder, listing.mode == Mode::kMin ? "lowest" : "highest", quote(metric));
  }
  if (!mode)
    fail("{}: it is not clear whether a low or a high {} is best\n  hint: give --min or --max", listing.folder,
         quote(metric));
  return {metric, *mode};
}

std::vector<Entry> choose_last(Listing& listing, std::size_t count, const Context& context, Need need) {
  std::vector<Entry> chosen;
  for (auto entry = listing.entries.rbegin(); entry != listing.entries.rend() && chosen.size() < count; ++entry) {
    if (has_save(chosen, *entry)) continue;
    if (check_entry(*context.fs, listing, *entry, need)) chosen.push_back(*entry);
    note_passed_over(*entry, context);
  }
  std::ranges::reverse(chosen);
  return chosen;
}

Best choose_best(Listing& listing, std::size_t count, const Criterion& criterion, const Context& context) {
  if (asks_for_named_best(listing, criterion)) {
    context.note("the run records which checkpoint has the lowest loss, but no losses");
    Entry* entry = listing.find(listing.named_best);
    return {{"loss"}, entry && check(*context.fs, *entry) ? std::vector{*entry} : std::vector<Entry>()};
  }
  if (count == 1 && criterion.metric.empty() && !criterion.mode && !listing.best_copy.empty() &&
      !scores_decide(listing)) {
    if (const auto copy = take_best_copy(listing, *context.fs)) {
      context.note(text("no score decides, but the trainer kept {} as its best", copy->name));
      return {{std::string(kUnnamedMetric)}, {*copy}};
    }
  }
  Best best{resolve(listing, criterion)};
  std::vector<std::string> gone;
  std::optional<std::int64_t> better_step;
  // If none is finite, the model may hold an infinite constant, and the scores decide alone.
  const bool any_finite =
      std::ranges::any_of(listing.entries, [](const Entry& entry) { return entry.usable() && entry.finite; });
  for (const std::size_t i : best.ranking.order(listing.entries)) {
    if (best.entries.size() == count) break;
    Entry& entry = listing.entries[i];
    if (has_save(best.entries, entry)) continue;
    if (check_entry(*context.fs, listing, entry) && (entry.finite || !any_finite)) best.entries.push_back(entry);
    if (entry.state == State::kRemoved) gone.push_back(entry.name);
    if (entry.state == State::kLogged && best.entries.empty() && !better_step) better_step = entry.step;
    note_passed_over(entry, context);
  }
  if (!any_finite && !best.entries.empty()) context.note("every checkpoint has NaN or infinity in its weights");
  if (!gone.empty() && best.entries.size() == count)
    context.note(text("passed over {}: well scored, but removed", some_of(gone)));
  if (better_step && !best.entries.empty())
    context.note(text("step {} has a better {} than any save, but nothing shows that it was saved", *better_step,
                      printable(best.ranking.metric)));
  note_unscored(listing, best.ranking.metric, context);
  if (!listing.best_copy.empty() && !listing.find(listing.best_copy) && !is_scored_by_trainer(listing))
    context.note(
        text("the trainer kept {} as its best, which has no score here and was not ranked", listing.best_copy));
  return best;
}

}  // namespace tensorkeep
