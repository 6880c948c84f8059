#include <bit>
#include <cmath>
#include <set>

#include "conventions/metrics.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/log.h"
#include "trainers/trainers.h"

namespace tensorkeep {
namespace {

using Unit = std::optional<std::int64_t> LogRecord::*;
/// One metric's records by their step or epoch.
using Series = std::map<std::int64_t, const LogRecord*>;

struct Training {
  std::vector<const LogRecord*> records;
  std::int64_t first = 0;
};

/// Splits where the count starts again from the beginning. Going back only part of the way is a resumed training,
/// whose later records win; and records that are printed a second time are neither.
std::vector<Training> split_trainings(const Log& log, Unit unit, const std::string& metric) {
  std::vector<Training> trainings;
  std::set<std::pair<std::int64_t, std::uint64_t>> seen;
  std::int64_t previous = 0;
  for (const LogRecord& record : log.records) {
    // Other metrics may be interleaved with this one, each with a count of its own.
    if (!(record.*unit) || !record.metrics.contains(metric)) continue;
    const std::int64_t position = *(record.*unit);
    if (!seen.emplace(position, std::bit_cast<std::uint64_t>(record.metrics.at(metric))).second) continue;
    if (trainings.empty() || (position < previous && position <= trainings.back().first))
      trainings.push_back({.first = position});
    trainings.back().records.push_back(&record);
    previous = position;
  }
  return trainings;
}

/// Steps that start again with each epoch do not say where in the training a record is.
bool steps_restart(const Log& log) {
  const LogRecord* previous = nullptr;
  for (const LogRecord& record : log.records) {
    if (!record.step || !record.epoch) continue;
    if (previous && record.epoch > previous->epoch && record.step < previous->step) return true;
    previous = &record;
  }
  return false;
}

class MetricMatcher {
 public:
  MetricMatcher(const Log& log, const Listing& listing, const RunOptions& options, const std::string& metric)
      : log_(log), listing_(listing), options_(options), metric_(metric) {
    for (const Entry& entry : listing.entries) {
      if (entry.state != State::kLeftover && entry.state != State::kAbandoned && entry.counts != Counts::kPlace)
        entries_.push_back(&entry);
    }
  }

  /// Throws Error where it would have to guess.
  void match(std::vector<Metrics>& out) {
    const auto has = [&](Unit unit) {
      return std::ranges::any_of(
          log_.records, [&](const LogRecord& record) { return record.*unit && record.metrics.contains(metric_); });
    };
    const bool has_steps = has(&LogRecord::step) && !steps_restart(log_);
    const bool has_epochs = has(&LogRecord::epoch);
    const bool know_steps = std::ranges::all_of(entries_, [](const Entry* entry) {
      return entry->counts == Counts::kSteps || entry->state == State::kIncomplete;
    });
    const bool know_epochs = std::ranges::any_of(entries_, [](const Entry* entry) { return entry->epoch.has_value(); });
    if (entries_.empty() || (!has_steps && !has_epochs)) return;
    if (know_steps && has_steps) {
      by_step(series(&LogRecord::step), out);
    } else if (know_steps && !know_epochs) {
      fail("{}: {} is logged by epoch, but the checkpoints are numbered by step", log_.path, quote(metric_));
    } else if (has_epochs && (know_epochs || !has_steps || counts_epochs())) {
      by_epoch(series(&LogRecord::epoch), out);
    } else {
      // What a logger calls the step is often the epoch.
      const Series steps = series(&LogRecord::step);
      const bool like_epochs = !steps.empty() &&
                               steps.rbegin()->first - steps.begin()->first + 1 == std::ssize(steps) &&
                               steps.rbegin()->first < 1000;
      if (know_epochs && !like_epochs)
        fail("{}: {} is logged by step, but the checkpoints are numbered by epoch", log_.path, quote(metric_));
      like_epochs ? by_epoch(steps, out) : by_step(steps, out);
    }
  }

 private:
  /// Of the one training that the checkpoints come from.
  Series series(Unit unit) const {
    const std::vector<Training> trainings = split_trainings(log_, unit, metric_);
    const std::string folder = base_name(spelled_out(listing_.folder));
    const auto saved_here = [&](const Training& training) {
      return std::ranges::any_of(training.records, [&](const LogRecord* record) { return record->saved_in == folder; });
    };
    const bool any_saved_here = std::ranges::count(log_.records, folder, &LogRecord::saved_in) > 0;
    std::vector<Series> candidates;
    std::vector<std::string> choices;
    for (std::size_t i = 0; i < trainings.size(); ++i) {
      if (options_.training ? *options_.training != static_cast<int>(i) + 1
                            : any_saved_here && !saved_here(trainings[i]))
        continue;
      Series& found = candidates.emplace_back();
      for (const LogRecord* record : trainings[i].records) found[(record->*unit).value_or(0)] = record;
      choices.push_back(text("--training {} (from line {})", i + 1, trainings[i].records[0]->line));
    }
    if (candidates.size() > 1) {
      choices.resize(std::min<std::size_t>(choices.size(), 6));
      fail("{}: holds {} trainings that log {}\n  hint: choose with {}", log_.path, candidates.size(), quote(metric_),
           join(choices, " or "));
    }
    if (candidates.empty())
      fail("{}: the training that wrote {} does not log {}", log_.path, listing_.folder, quote(metric_));
    return candidates[0];
  }

  static std::int64_t number_of(const Entry& entry) { return entry.epoch.value_or(entry.step); }

  /// For checkpoints whose numbers could count either.
  bool counts_epochs() const {
    if (log_.from_athena && entries_[0]->name.starts_with("ckpt-")) return true;
    std::set<std::int64_t> steps;
    std::int64_t last_epoch = 0;
    bool same = true;
    for (const LogRecord& record : log_.records) {
      if (record.step && record.metrics.contains(metric_)) steps.insert(*record.step);
      last_epoch = std::max(last_epoch, record.epoch.value_or(0));
      same = same && record.step == record.epoch;
    }
    const bool fit_epochs =
        std::ranges::all_of(entries_, [&](const Entry* entry) { return entry->step <= last_epoch + 2; });
    const bool fit_steps =
        std::ranges::all_of(entries_, [&](const Entry* entry) { return steps.contains(entry->step); });
    if (fit_epochs && fit_steps && !same && !options_.epoch_offset) ask("by its epochs or by its steps");
    return fit_epochs;
  }

  void by_step(const Series& steps, std::vector<Metrics>& out) const {
    // Lightning logs a step before it counts it.
    const std::int64_t lag = listing_.trainer == kLightning ? 1 : 0;
    for (const Entry* entry : entries_) {
      const auto found = steps.find(entry->step - lag);
      if (found == steps.end() || (lag && entry->epoch && found->second->epoch.value_or(*entry->epoch) != entry->epoch))
        continue;
      out[entry - listing_.entries.data()][metric_] = found->second->metrics.at(metric_);
    }
  }

  void by_epoch(const Series& epochs, std::vector<Metrics>& out) const {
    const std::int64_t offset = options_.epoch_offset ? *options_.epoch_offset : find_offset(epochs);
    std::map<std::int64_t, std::set<std::int64_t>> saves;
    for (const Entry* entry : entries_) saves[number_of(*entry)].insert(entry->step);
    for (const Entry* one : entries_) {
      const Entry& entry = *one;
      const auto found = epochs.find(number_of(entry) - offset);
      // Of several saves within an epoch, none can be told to be the one that was scored.
      const bool shared = saves[number_of(entry)].size() > 1;
      if (found != epochs.end() && !shared && (entry.epoch || entry.counts != Counts::kSteps))
        out[&entry - listing_.entries.data()][metric_] = found->second->metrics.at(metric_);
    }
  }

  /// The epochs of the training, with those in which this metric was not measured.
  std::set<std::int64_t> all_epochs(const Series& scored) const {
    std::set<std::int64_t> epochs;
    for (const auto& one : scored) epochs.insert(one.first);
    if (split_trainings(log_, &LogRecord::epoch, metric_).size() != 1) return epochs;
    for (const LogRecord& record : log_.records) {
      if (record.epoch) epochs.insert(*record.epoch);
    }
    return epochs;
  }

  std::int64_t find_offset(const Series& epochs) const {
    const std::set<std::int64_t> logged = all_epochs(epochs);
    const bool log_has_zero = logged.contains(0) || std::ranges::any_of(log_.records, [](const LogRecord& record) {
                                return record.epoch == 0;
                              });
    const auto [lowest, highest] =
        std::ranges::minmax(entries_, {}, [](const Entry* entry) { return number_of(*entry); });
    if (number_of(*highest) > epochs.rbegin()->first + 2 && (log_.from_athena || !highest->epoch)) {
      fail("{}: its epochs end at {}, but the checkpoints go on to {}, so they were not saved once an epoch", log_.path,
           epochs.rbegin()->first, highest->name);
    }
    const bool saves_count_from_one = lowest->name.starts_with("ckpt-") &&
                                      (listing_.trainer == kAthena || listing_.trainer == kTensorFlow) &&
                                      number_of(*lowest) > 0;
    if (saves_count_from_one && (log_.from_athena || log_has_zero)) return 1;
    if (listing_.trainer == kEspnet || listing_.trainer == kFairseq) return log_has_zero ? 1 : 0;
    std::vector<std::int64_t> offsets = {0, log_has_zero ? 1 : -1};
    // With one checkpoint more than the log has epochs, number 0 may be the weights from before the training.
    const bool files_have_zero = number_of(*lowest) == 0 && number_of(*highest) != *logged.rbegin() + 1;
    if ((files_have_zero || listing_.trainer == kLightning) && log_has_zero) return 0;
    // Narrowed first by scores in the checkpoints' names, then by whether every checkpoint gets its epoch.
    const auto narrow = [&](const auto& fits) {
      std::vector<std::int64_t> fitting;
      std::ranges::copy_if(offsets, std::back_inserter(fitting), [&](std::int64_t offset) {
        return std::ranges::all_of(entries_,
                                   [&](const Entry* entry) { return fits(*entry, number_of(*entry) - offset); });
      });
      if (fitting.size() == 1) offsets = std::move(fitting);
    };
    narrow([&](const Entry& entry, std::int64_t epoch) {
      const auto found = epochs.find(epoch);
      return entry.metrics.empty() || (found != epochs.end() && agrees(entry, *found->second));
    });
    if (offsets.size() > 1) narrow([&](const Entry&, std::int64_t epoch) { return logged.contains(epoch); });
    if (offsets.size() > 1)
      ask(text("as epoch {} or as epoch {} of the log", number_of(*highest), number_of(*highest) - offsets[1]),
          offsets[1]);
    return offsets[0];
  }

  /// Whether a score in a name, which is rounded, is one of the record's.
  static bool agrees(const Entry& entry, const LogRecord& record) {
    return std::ranges::any_of(entry.metrics, [&](const auto& own) {
      const std::string spelled = text("{}", own.second);
      const double slack =
          0.51 *
          std::pow(
              10.0,
              -std::max(2.0, static_cast<double>(spelled.size() - std::min(spelled.find('.'), spelled.size())) - 1));
      return std::ranges::any_of(record.metrics, [&](const auto& logged) {
        return (own.first == logged.first || own.first == kUnnamedMetric) &&
               std::fabs(logged.second - own.second) <= slack;
      });
    });
  }

  [[noreturn]] void ask(const std::string& ways, std::int64_t other_offset = 1) const {
    fail(
        "{}: it is not clear whether {} is to be read {}\n  hint: give --epoch-offset 0 or --epoch-offset {}: a "
        "checkpoint's number minus its epoch in the log",
        log_.path, entries_.back()->name, ways, other_offset);
  }

  const Log& log_;
  const Listing& listing_;
  const RunOptions& options_;
  const std::string& metric_;
  std::vector<const Entry*> entries_;
};

/// One score that cannot be read might be the best, so none of that metric is used.
void withhold_doubtful(const Log& log, Matched& matched) {
  std::set<std::string> doubtful;
  for (const LogRecord& record : log.records) {
    for (const auto& [metric, doubt] : record.doubts) {
      if (!doubtful.insert(metric).second) continue;
      matched.unmatched[metric] = text("{}: {}", log.path, doubt);
      for (Metrics& scores : matched.metrics) scores.erase(metric);
    }
  }
}

}  // namespace

Matched match_log(const Log& log, const Listing& listing, const RunOptions& options) {
  Matched matched{.metrics = std::vector<Metrics>(listing.entries.size())};
  std::map<std::string, std::size_t> by_name;
  for (std::size_t i = 0; i < listing.entries.size(); ++i) by_name.emplace(listing.entries[i].name, i);
  std::set<std::string> metrics;
  for (const LogRecord& record : log.records) {
    const auto named = by_name.find(record.checkpoint);
    for (const auto& [metric, value] : record.metrics) {
      if (named != by_name.end()) matched.metrics[named->second][metric] = value;
      if (record.checkpoint.empty()) metrics.insert(metric);
    }
  }
  for (const std::string& metric : metrics) {
    try {
      MetricMatcher(log, listing, options, metric).match(matched.metrics);
    } catch (const Error& doubt) {
      matched.unmatched[metric] = doubt.what();
    }
  }
  withhold_doubtful(log, matched);
  return matched;
}

}  // namespace tensorkeep
