#include "trainers/logs/scores.h"

#include <algorithm>
#include <cerrno>

#include "conventions/metrics.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/find.h"
#include "trainers/logs/match.h"
#include "trainers/logs/read_source.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

bool gave_scores(const LogDigest& log) { return log.extent().has_scores || !log.doubts().empty(); }

std::set<std::string> metrics_of_entries(const Listing& listing) {
  std::set<std::string> names;
  for (const Entry& entry : listing.entries) {
    for (const auto& score : entry.metrics) names.insert(score.first);
  }
  return names;
}

/// A training loss says too little to leave a log unread.
bool has_held_out_scores(const Listing& listing) {
  const auto is_doubted_held_out = [](const auto& doubt) { return is_held_out(doubt.first); };
  return !listing.metric.empty() || std::ranges::any_of(metrics_of_entries(listing), is_held_out) ||
         std::ranges::any_of(listing.unmatched, is_doubted_held_out);
}

/// In "iter 500: train 3.4 val 3.5" no name says what is measured. But training makes it better, so the way that
/// "train" goes is the good one.
void take_direction_from_training(const LogDigest& log, Listing& listing) {
  if (!listing.metric.empty()) return;
  std::optional<Mode> mode;
  std::string validation;
  for (MetricId metric = 0; metric < log.metric_count(); ++metric) {
    const std::string& name = log.name_of(metric);
    if (!is_only_a_split(name)) continue;
    if (is_validation(name)) validation = name;
    if (is_held_out(name)) continue;
    for (const Unit unit : {Unit::kEpoch, Unit::kStep}) {
      for (const ScoreSeries& series : log.track(metric, unit).trainings) {
        // A smaller change may be noise.
        const double change = 0.1 * std::fabs(series.first_value);
        if (series.last_value < series.first_value - change) mode = Mode::kMin;
        if (series.last_value > series.first_value + change) mode = Mode::kMax;
      }
    }
  }
  if (!mode || !metrics_of_entries(listing).contains(validation)) return;
  listing.metric = validation;
  listing.mode = mode;
  const bool falls = mode == Mode::kMin;
  listing.notes.push_back(text("{}: took a {} {} for the best, as the training's own score {}", log.path(),
                               falls ? "low" : "high", quote(validation), falls ? "falls" : "rises"));
}

/// Either may have been rounded, to two decimals or to three digits.
bool agree_but_for_rounding(double own, double logged) {
  return std::fabs(logged - own) <= 0.0051 * std::max(1.0, std::fabs(own));
}

/// A log's "accuracy" may be of training batches, and the trainer's of validation. If the two never agree where a
/// save has both, the log's must not fill the gaps in the trainer's.
void drop_namesakes(const Listing& listing, Matched& matched) {
  std::map<std::string, bool> ever_agrees;
  for (std::size_t i = 0; i < listing.entries.size(); ++i) {
    for (const auto& [name, own] : listing.entries[i].metrics) {
      const auto logged = matched.metrics[i].find(name);
      if (logged == matched.metrics[i].end()) continue;
      if (!ever_agrees[name]) ever_agrees[name] = agree_but_for_rounding(own, logged->second);
    }
  }
  for (const auto& [name, agrees] : ever_agrees) {
    if (agrees) continue;
    for (Metrics& scores : matched.metrics) scores.erase(name);
  }
}

/// Scores that the entries already have win.
void add_scores(const LogDigest& log, Matched matched, Listing& listing) {
  std::ranges::copy(log.notes, std::back_inserter(listing.notes));
  const std::set<std::string> known_before = metrics_of_entries(listing);
  drop_namesakes(listing, matched);
  for (std::size_t i = 0; i < listing.entries.size(); ++i) {
    for (const auto& score : matched.metrics[i]) listing.unmatched.erase(score.first);
    listing.entries[i].metrics.merge(matched.metrics[i]);
  }
  std::erase_if(matched.unmatched, [&](const auto& doubt) { return known_before.contains(doubt.first); });
  listing.unmatched.merge(matched.unmatched);
  if (!listing.training.numbers_count_time && !matched.one_to_one_metric.empty()) {
    listing.training.numbers_count_time = {
        Evidence::kChecked, text("{} has a row of {} for each", log.path(), quote(matched.one_to_one_metric))};
  }
  take_direction_from_training(log, listing);
}

/// A metric of the log by which saves would be chosen. Empty if it has none.
std::string validation_metric_of(const LogDigest& log) {
  for (MetricId metric = 0; metric < log.metric_count(); ++metric) {
    const std::string& name = log.name_of(metric);
    const bool has_rows =
        !log.track(metric, Unit::kStep).trainings.empty() || !log.track(metric, Unit::kEpoch).trainings.empty();
    if (has_rows && is_validation(name) && mode_from_name(name)) return name;
  }
  return "";
}

void add_unreadable_log(std::string_view problem, Listing& listing) {
  listing.unreadable_logs.push_back(first_line_of(problem));
  listing.notes.push_back(text("ignored {}", listing.unreadable_logs.back()));
}

/// Nothing, and a line in `unreadable_logs`, if it cannot be read.
std::unique_ptr<LogDigest> try_to_digest(FileSystem& fs, const LogSource& source, const RunOptions& options,
                                         Listing& listing) {
  try {
    std::unique_ptr<LogDigest> log = digest_of(fs, source, listing, options);
    if (gave_scores(*log)) return log;
    if (source.is_surely_a_log) fail_without_scores(source.path);
  } catch (const IoError& error) {
    // A failing disk or network says nothing about the log.
    if (error.code() != EACCES && error.code() != EPERM && error.code() != ENOENT) throw;
    add_unreadable_log(error.what(), listing);
  } catch (const Error& error) {
    add_unreadable_log(error.what(), listing);
  }
  return nullptr;
}

/// Whether the log is of this training: where the two disagree, a save has mostly what was logged for the one before.
bool stores_earlier_scores(const Listing& listing, const Listing& logged, const std::string& metric) {
  // Before the first validation, a name has 0 in the score's place.
  double previous = 0;
  int balance = 0;
  for (std::size_t i = 0; i < listing.entries.size(); ++i) {
    const Metrics& stored = listing.entries[i].metrics;
    const Metrics& in_log = logged.entries[i].metrics;
    if (!in_log.contains(metric)) continue;
    if (stored.contains(metric) && !agree_but_for_rounding(stored.at(metric), in_log.at(metric)))
      balance += agree_but_for_rounding(stored.at(metric), previous) ? 1 : -1;
    previous = in_log.at(metric);
  }
  return balance >= 0;
}

}  // namespace

void add_scores_from_found_logs(FileSystem& fs, const std::string& given_folder, const RunOptions& options,
                                Listing& listing) {
  if (!options.log.empty() || listing.entries.empty()) return;
  // Scores that a trainer keeps for its saves need not say in their names that they are held out.
  const bool had_own_scores = std::ranges::any_of(metrics_of_entries(listing), [](const std::string& metric) {
    return measures_quality(metric) && !is_training_loss(metric);
  });
  std::vector<LogSource> sources = find_logs(fs, given_folder, listing);
  std::ranges::stable_partition(sources, [](const LogSource& one) { return one.form != LogSource::Form::kConsole; });
  std::string unused_validation;
  for (const LogSource& source : sources) {
    if (source.form == LogSource::Form::kConsole && has_held_out_scores(listing)) break;
    const std::unique_ptr<LogDigest> log = try_to_digest(fs, source, options, listing);
    if (!log) continue;
    add_scores(*log, match_log(*log, listing, options), listing);
    if (const std::string metric = validation_metric_of(*log); !metric.empty())
      unused_validation = text("{}: no {} in it belongs to a checkpoint", source.path, quote(metric));
  }
  // The training was validated, but nothing says which save did best.
  const bool best_is_known = !listing.metric.empty() || !listing.named_best.empty() || !listing.best_copy.empty() ||
                             had_own_scores || std::ranges::any_of(metrics_of_entries(listing), is_held_out);
  if (!unused_validation.empty() && listing.unmatched.empty() && !best_is_known)
    add_unreadable_log(unused_validation, listing);
}

void prefer_logged_scores(FileSystem& fs, const std::string& given_folder, const RunOptions& options,
                          Listing& listing) {
  if (metrics_of_entries(listing).empty()) return;
  Listing logged = listing;
  for (Entry& entry : logged.entries) entry.metrics.clear();
  add_scores_from_found_logs(fs, given_folder, options, logged);
  for (const std::string& metric : metrics_of_entries(logged)) {
    if (!stores_earlier_scores(listing, logged, metric)) continue;
    double previous = 0;
    std::size_t corrected = 0;
    for (std::size_t i = 0; i < listing.entries.size(); ++i) {
      Metrics& stored = listing.entries[i].metrics;
      const Metrics& in_log = logged.entries[i].metrics;
      const bool is_logged = in_log.contains(metric);
      if (stored.contains(metric) && is_logged && !agree_but_for_rounding(stored[metric], in_log.at(metric))) {
        stored[metric] = in_log.at(metric);
        ++corrected;
      } else if (stored.contains(metric) && !is_logged &&
                 static_cast<float>(stored[metric]) == static_cast<float>(previous)) {
        stored.erase(metric);
      }
      if (stored.contains(metric)) previous = stored[metric];
    }
    if (corrected == 0) continue;
    listing.notes.push_back(text(
        "{} stored another {} than the log has for that step, as when saving comes before validating; took the log's",
        count_of(corrected, "checkpoint"), quote(metric)));
  }
}

void take_scores_from_named_log(FileSystem& fs, const RunOptions& options, Listing& listing) {
  Listing scored = listing;
  scored.unmatched.clear();
  scored.unreadable_logs.clear();
  scored.metric.clear();
  scored.mode.reset();
  scored.named_best.clear();
  scored.best_copy.clear();
  for (Entry& entry : scored.entries) entry.metrics.clear();

  bool any_gave_scores = false;
  for (const LogSource& source : sources_at(fs, options.log, listing)) {
    const std::unique_ptr<LogDigest> log = digest_of(fs, source, listing, options);
    if (!gave_scores(*log)) continue;
    any_gave_scores = true;
    // The scores that are replaced may still show which epoch is whose.
    add_scores(*log, match_log(*log, listing, options), scored);
  }
  if (!any_gave_scores) fail_without_scores(options.log);
  if (!scored.entries.empty() && scored.unmatched.empty() && metrics_of_entries(scored).empty()) {
    fail(
        "{}: none of its scores belongs to a checkpoint of {}\n  hint: a score needs the step, epoch or name of its "
        "checkpoint",
        options.log, listing.folder);
  }
  listing = std::move(scored);
}

}  // namespace tensorkeep
