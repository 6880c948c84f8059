#include "trainers/logs/match.h"

#include <algorithm>

#include "conventions/metrics.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/numbering.h"

namespace tensorkeep {
namespace {

/// For each entry that has a row, the position of that row.
using Positions = std::map<const Entry*, std::int64_t>;

struct Pairing {
  const ScoreSeries* series = nullptr;
  Positions positions;

  void add_if_logged(const Entry* entry, std::int64_t position) {
    if (series->find(position)) positions[entry] = position;
  }
};

/// Finds the row of one metric that belongs to each save. Throws Error where it would have to guess.
class MetricMatcher {
 public:
  MetricMatcher(const LogDigest& log, const SaveNumbering& saves, EpochOffsets& offsets, const RunOptions& options,
                MetricId metric)
      : log_(log),
        extent_(log.extent()),
        saves_(saves),
        offsets_(offsets),
        options_(options),
        metric_(metric),
        has_steps_(!log.track(metric, Unit::kStep).trainings.empty() && !extent_.steps_restart),
        has_epochs_(!log.track(metric, Unit::kEpoch).trainings.empty()) {}

  Pairing match() const {
    if (!has_steps_ && !has_epochs_) return {};
    if (has_steps_ && saves_.steps_are_known && !extent_.steps_count_calls) {
      const ScoreSeries& steps = series_by(Unit::kStep);
      if (!steps_count_evaluations(steps)) {
        Pairing pairing = by_step(steps);
        if (pairing.positions.empty() && saves_.counts_saves && steps.count == saves_.highest) return one_to_one();
        if (!saves_.has_logged_steps && !has_epochs_) return exact_or_shifted(std::move(pairing));
        if (!epochs_contradict(pairing)) return pairing;
        if (!has_epochs_) refuse_units("a step that is not the saves'", "step");
      }
    }
    if (saves_.counts_saves && !saves_.has_logged_epochs && !options_.epoch_offset) return one_to_one();
    if (has_epochs_ && numbers_are_epochs()) return by_epoch(Unit::kEpoch);
    if (has_steps_ && saves_.epochs_are_known) return epochs_against_steps();
    if (has_steps_ && (!saves_.steps_are_known || extent_.steps_count_calls)) return numbers_against_steps();
    refuse_units("epoch", "step");
  }

  /// Without throwing: what is in doubt is left open.
  SavesInLog find_saves(const Listing& listing) const {
    Pairing pairing;
    try {
      if (saves_.newest && !log_.doubts().contains(metric_)) pairing = match();
    } catch (const Error&) {
      pairing = {};
    }
    SavesInLog found{.series = pairing.series ? pairing.series : likeliest_series()};
    const auto is_found = [&](const ScoreSeries& series) { return &series == found.series; };
    if (std::ranges::any_of(log_.track(metric_, Unit::kEpoch).trainings, is_found)) found.unit = Unit::kEpoch;
    // Steps that go on far beyond the saves may count samples, as DeepSpeed's do, and meet some saves by chance.
    const bool is_by_known_steps = pairing.series && found.unit == Unit::kStep && saves_.steps_are_known;
    if (is_by_known_steps && pairing.series->last > 2 * saves_.highest_step) return found;
    for (const auto& [entry, position] : pairing.positions)
      found.points[entry - listing.entries.data()] = pairing.series->points.at(position);
    return found;
  }

 private:
  const ScoreSeries* likeliest_series() const {
    const Unit unit = has_steps_ || !has_epochs_ ? Unit::kStep : Unit::kEpoch;
    const std::vector<ScoreSeries>& trainings = log_.track(metric_, unit).trainings;
    if (trainings.empty()) return nullptr;
    try {
      return &series_by(unit);
    } catch (const Error&) {
      return &trainings.back();
    }
  }

  const std::string& name() const { return log_.name_of(metric_); }

  /// Of the one training that the saves come from.
  const ScoreSeries& series_by(Unit unit) const {
    const ScoreTrack& track = log_.track(metric_, unit);
    if (track.has_too_many_trainings)
      fail("{}: the count of {} starts again over {} times", log_.path(), quote(name()), track.trainings.size());
    std::vector<const ScoreSeries*> candidates;
    std::vector<std::string> choices;
    int number = 0;
    for (const ScoreSeries& series : track.trainings) {
      ++number;
      if (log_.chosen_training && *log_.chosen_training != number) continue;
      if (!log_.chosen_training && extent_.any_saved_here && !series.saved_here) continue;
      candidates.push_back(&series);
      if (choices.size() < 6) choices.push_back(text("--training {} (from line {})", number, series.first_line));
    }
    if (candidates.empty())
      fail("{}: the training that wrote the checkpoints does not log {}", log_.path(), quote(name()));
    // A training whose log was finished before the oldest save was written did not write the saves.
    const auto ended_before_saves = [&](const ScoreSeries* series) {
      return series->written_until > 0 && series->written_until < log_.oldest_save_time();
    };
    const bool only_the_last_is_left = !ended_before_saves(candidates.back()) &&
                                       std::all_of(candidates.begin(), candidates.end() - 1, ended_before_saves);
    if (candidates.size() > 1 && !only_the_last_is_left) {
      fail("{}: holds {} trainings that log {}\n  hint: choose with {}", log_.path(), candidates.size(), quote(name()),
           join(choices, " or "));
    }
    return *candidates.back();
  }

  /// Whether the metric's steps stay among the epochs that other rows give, while the steps of those go far beyond.
  /// A validation's "step" is then its epoch.
  bool steps_are_the_logs_epochs(const ScoreSeries& steps) const {
    if (has_epochs_ || !extent_.last_epoch || steps.last <= 0) return false;
    return steps.last <= *extent_.last_epoch + 1 && 2 * steps.last <= extent_.last_step;
  }

  /// Whether the metric's "step" goes 1, 2, 3, once for each save or epoch, while the saves' steps go far beyond.
  bool steps_count_evaluations(const ScoreSeries& steps) const {
    if (saves_.epochs_are_known && steps_are_the_logs_epochs(steps)) return true;
    if (!steps.is_dense() || steps.first > 1 || steps.count < 2 || saves_.highest_step <= steps.last + 1) return false;
    if (saves_.epochs_are_known || saves_.counts_saves) {
      if (steps.count == saves_.highest || steps.count == saves_.highest + 1) return true;
    }
    return steps.count == saves_.save_count && saves_.highest_step >= 2 * steps.count;
  }

  Pairing by_step(const ScoreSeries& steps) const {
    Pairing pairing{&steps};
    for (const Entry* entry : saves_.entries) {
      const auto step = saves_.step_of(*entry);
      if (!step) continue;
      pairing.add_if_logged(entry, *step);
      if (*step == entry->step && is_closing_evaluation(steps, *step)) pairing.add_if_logged(entry, *step + 1);
    }
    return pairing;
  }

  /// A script may log under its loop's index, 74, and save under the count of steps, 75. But it may as well have
  /// trained in between. An evaluation before or after the training meets its save exactly even so.
  Pairing exact_or_shifted(Pairing exact) const {
    const Pairing earlier = with_offset(*exact.series, 1);
    const bool looks_shifted = earlier.positions.size() >= 2 * std::max<std::size_t>(exact.positions.size(), 1);
    if (options_.epoch_offset && (looks_shifted || exact.positions.empty()))
      return with_offset(*exact.series, *options_.epoch_offset);
    if (!looks_shifted || !is_validation(name())) return exact;
    const auto& [entry, step] = *earlier.positions.begin();
    fail(
        "{}: {} is logged one step before the checkpoints, as at {} for {}\n  hint: if those are the same weights, "
        "give --epoch-offset 1; if not, 0",
        log_.path(), quote(name()), step, entry->name);
  }

  /// A training of 15,000 steps that counts from 0 saves its last as 14,999. An evaluation that follows the training
  /// is logged at 15,000, where nothing was trained.
  bool is_closing_evaluation(const ScoreSeries& steps, std::int64_t saved_step) const {
    const std::int64_t next = saved_step + 1;
    if (steps.last != next || extent_.last_step != next || steps.find(saved_step)) return false;
    // Without earlier evaluations, a lone row after step 1,000 may be a test of some other save.
    if (steps.count == 1 && next % 10 != 0) return false;
    for (MetricId other = 0; other < log_.metric_count(); ++other) {
      const std::vector<ScoreSeries>& trainings = log_.track(other, Unit::kStep).trainings;
      if (!trainings.empty() && trainings.back().last == saved_step) return true;
    }
    return false;
  }

  /// Whether the epochs show that the log's steps are not the saves', as when those count two optimizers.
  bool epochs_contradict(const Pairing& pairing) const {
    if (!saves_.has_logged_steps) return false;
    for (const Entry* entry : saves_.entries) {
      const auto epoch = entry->logged_epoch ? entry->logged_epoch : entry->epoch;
      if (!epoch || !entry->logged_step) continue;
      const ScoreSeries::Point* point = pairing.series->find(*entry->logged_step);
      if (point && point->epoch && point->epoch != epoch) return true;
      const bool is_beyond_log = entry->logged_step > extent_.last_step;
      if (is_beyond_log && extent_.last_epoch > epoch) return true;
      if (is_beyond_log && extent_.last_epoch == epoch && pairing.positions.empty()) return true;
    }
    return false;
  }

  /// Whether saves whose numbers could count anything count this log's epochs.
  bool numbers_are_epochs() const {
    if (saves_.epochs_are_known || saves_.counts_saves) return true;
    if (saves_.steps_are_known) return false;
    if (!has_steps_) return true;
    if (saves_.highest > extent_.last_epoch.value_or(0) + 2) return false;
    if (extent_.steps_equal_epochs || options_.epoch_offset) return true;
    const ScoreSeries& steps = series_by(Unit::kStep);
    const bool fit_steps = by_step(steps).positions.size() == saves_.entries.size() && ends_near_the_saves(steps);
    if (fit_steps && !extent_.steps_count_calls) offsets_.ask("by its epochs or by its steps", 1);
    return true;
  }

  /// `unit` is what the log calls the number that is taken for the epoch.
  Pairing by_epoch(Unit unit) const {
    const ScoreSeries& series = series_by(unit);
    const bool use_logged_epochs = saves_.has_logged_epochs && !options_.epoch_offset;
    // A trainer whose rule for steps is known logs its own epochs as they are.
    const bool epochs_are_the_trainers = use_logged_epochs || (saves_.has_logged_steps && saves_.epochs_are_known);
    std::int64_t offset = options_.epoch_offset.value_or(0);
    if (!options_.epoch_offset && !epochs_are_the_trainers)
      offset = offsets_.find(series, unit, log_.track(metric_, unit).trainings.size() == 1);
    return at_epochs(series, [&](const Entry& entry) -> std::optional<std::int64_t> {
      if (use_logged_epochs) return entry.logged_epoch;
      const auto number = SaveNumbering::epoch_or_number_of(entry);
      if (!number) return std::nullopt;
      return *number - offset;
    });
  }

  template <class EpochOf>
  Pairing at_epochs(const ScoreSeries& series, const EpochOf& epoch_of) const {
    std::map<std::int64_t, std::set<std::int64_t>> steps_by_epoch;
    for (const Entry* entry : saves_.entries) {
      if (const auto epoch = epoch_of(*entry)) steps_by_epoch[*epoch].insert(entry->step);
    }
    Pairing pairing{&series};
    for (const Entry* entry : saves_.entries) {
      const auto epoch = epoch_of(*entry);
      // Of several saves within an epoch, none can be told to be the one that was scored.
      if (epoch && steps_by_epoch[*epoch].size() == 1) pairing.add_if_logged(entry, *epoch);
    }
    return pairing;
  }

  Pairing with_offset(const ScoreSeries& series, std::int64_t offset) const {
    return at_epochs(series, [&](const Entry& entry) { return std::optional(entry.step - offset); });
  }

  /// For saves that are only counted: the Nth belongs to the Nth epoch or evaluation, if there are as many of those.
  Pairing one_to_one() const {
    const Unit unit = has_epochs_ ? Unit::kEpoch : Unit::kStep;
    const ScoreSeries& series = series_by(unit);
    const std::int64_t first_number = saves_.first_number.value_or(saves_.lowest == 0 ? 0 : 1);
    const std::int64_t saves_made = saves_.highest - first_number + 1;
    if (has_epochs_) {
      // A log that announces a save after each epoch counts those from 0. It may have lost its start, or be ahead.
      const bool announces_saves =
          series.is_dense() && series.announced_saves >= std::max<std::int64_t>(series.count - 1, 1);
      if (announces_saves && saves_made <= series.last + 2) return with_offset(series, first_number);
      const std::int64_t first_epoch = extent_.first_epoch.value_or(0);
      const std::int64_t epochs = extent_.last_epoch.value_or(0) - first_epoch + 1;
      const bool is_only_training = log_.track(metric_, unit).trainings.size() == 1;
      if (is_only_training && (first_epoch == 0 || first_epoch == 1) && epochs == saves_made)
        return with_offset(series, first_number - first_epoch);
    }
    if (series.count != saves_made) {
      fail(
          "{}: {} was logged {}, but {} ends a count of {}, so they were not saved once an epoch or once an "
          "evaluation\n  hint: if they were, give --epoch-offset: a checkpoint's number minus its epoch in the log",
          log_.path(), quote(name()), count_of(series.count, "time"), saves_.newest->name,
          count_of(saves_made, "save"));
    }
    std::map<std::int64_t, std::int64_t> position_by_ordinal;
    for (const auto& [position, point] : series.points) position_by_ordinal[point.ordinal] = position;
    Pairing pairing{&series};
    for (const Entry* entry : saves_.entries) {
      const auto found = position_by_ordinal.find(entry->step - first_number + 1);
      if (found != position_by_ordinal.end()) pairing.positions[entry] = found->second;
    }
    return pairing;
  }

  /// If the saves' numbers counted something coarser than the log does, the log would go on at least twice as far.
  bool ends_near_the_saves(const ScoreSeries& series) const {
    return series.last < 2 * saves_.highest || series.last <= saves_.highest + saves_.widest_gap;
  }

  /// A tracker files a score that was given no step under step 0.
  bool was_logged_without_step(const ScoreSeries& steps) const {
    return steps.count == 1 && steps.first == 0 && saves_.highest > 1;
  }

  /// What a logger calls the step is often the epoch.
  Pairing epochs_against_steps() const {
    const ScoreSeries& steps = series_by(Unit::kStep);
    if (was_logged_without_step(steps)) return {};
    if (options_.epoch_offset || steps_are_the_logs_epochs(steps)) return by_epoch(Unit::kStep);
    // Calls that are skipped were made for other metrics.
    const bool may_be_epochs = steps.is_dense() || !extent_.steps_count_calls;
    if (may_be_epochs && ends_near_the_saves(steps)) return by_epoch(Unit::kStep);
    if (!steps.is_dense() || steps.first > 1) refuse_units("step", "epoch");
    offsets_.ask(text("as step {} of the log, whose steps go on to {}", saves_.highest, steps.last), 1);
  }

  /// For numbers that could count anything, or steps that may only count calls. The rows must bear the reading out.
  Pairing numbers_against_steps() const {
    constexpr std::int64_t kMostLikelyEpochs = 1000;
    const ScoreSeries& steps = series_by(Unit::kStep);
    if (was_logged_without_step(steps)) return {};
    if (options_.epoch_offset) return with_offset(steps, *options_.epoch_offset);
    const bool like_epochs = steps.is_dense() && steps.last < kMostLikelyEpochs && !saves_.steps_are_known;
    if (like_epochs && ends_near_the_saves(steps)) return by_epoch(Unit::kStep);

    Pairing pairing = by_step(steps);
    const auto is_within_log = [&](const Entry* entry) {
      return entry->step >= steps.first && entry->step <= steps.last;
    };
    const auto within_log = std::ranges::count_if(saves_.entries, is_within_log);
    if (within_log == 0) return pairing;
    // Rows at every tenth step meet a tenth of any numbers by chance.
    const auto met = std::ssize(pairing.positions);
    const bool rows_meet_saves = extent_.steps_count_calls ? met >= within_log : 2 * met >= within_log;
    if (rows_meet_saves && ends_near_the_saves(steps)) return pairing;
    fail(
        "{}: it is not clear that the number of {} counts what the steps of {} do, which go from {} to {}\n  hint: if "
        "it does, give --epoch-offset 0",
        log_.path(), saves_.newest->name, quote(name()), steps.first, steps.last);
  }

  [[noreturn]] void refuse_units(std::string_view logged_by, std::string_view numbered_by) const {
    fail("{}: {} is logged by {}, but the checkpoints are numbered by {}", log_.path(), quote(name()), logged_by,
         numbered_by);
  }

  const LogDigest& log_;
  const LogExtent& extent_;
  const SaveNumbering& saves_;
  EpochOffsets& offsets_;
  const RunOptions& options_;
  MetricId metric_;
  bool has_steps_;
  bool has_epochs_;
};

/// Whether every save has a row, and the metric ends with one of them.
bool is_one_to_one(const Pairing& pairing, const SaveNumbering& saves) {
  if (saves.save_count < 2) return false;
  bool has_last_row = false;
  for (const Entry* entry : saves.entries) {
    const auto found = pairing.positions.find(entry);
    if (found == pairing.positions.end() && entry->usable()) return false;
    if (found != pairing.positions.end() && found->second == pairing.series->last) has_last_row = true;
  }
  return has_last_row;
}

void match_by_number(const LogDigest& log, const Listing& listing, const RunOptions& options, Matched& matched) {
  const SaveNumbering saves(listing);
  if (!saves.newest) return;
  EpochOffsets offsets(log, saves);
  for (MetricId metric = 0; metric < log.metric_count(); ++metric) {
    const std::string& name = log.name_of(metric);
    try {
      const Pairing pairing = MetricMatcher(log, saves, offsets, options, metric).match();
      for (const auto& [entry, position] : pairing.positions)
        matched.metrics[entry - listing.entries.data()].emplace(name, pairing.series->points.at(position).value);
      if (matched.one_to_one_metric.empty() && is_one_to_one(pairing, saves)) matched.one_to_one_metric = name;
    } catch (const Error& doubt) {
      // Nobody need be asked about a learning rate.
      if (measures_quality(name)) matched.unmatched[name] = doubt.what();
    }
  }
}

}  // namespace

Matched match_log(const LogDigest& log, const Listing& listing, const RunOptions& options) {
  Matched matched{.metrics = std::vector<Metrics>(listing.entries.size())};
  for (std::size_t i = 0; i < listing.entries.size(); ++i) {
    const Entry& entry = listing.entries[i];
    if (may_get_scores(entry)) matched.metrics[i] = log.named_scores().at(entry.name);
  }
  match_by_number(log, listing, options, matched);
  for (const auto& [metric, why] : log.doubts()) {
    matched.unmatched[log.name_of(metric)] = text("{}: {}", log.path(), why);
    for (Metrics& scores : matched.metrics) scores.erase(log.name_of(metric));
  }
  return matched;
}

std::vector<SavesInLog> find_saves_in_log(const LogDigest& log, const Listing& listing, const RunOptions& options) {
  const SaveNumbering saves(listing);
  EpochOffsets offsets(log, saves);
  std::vector<SavesInLog> found;
  found.reserve(log.metric_count());
  for (MetricId metric = 0; metric < log.metric_count(); ++metric)
    found.push_back(MetricMatcher(log, saves, offsets, options, metric).find_saves(listing));
  return found;
}

}  // namespace tensorkeep
