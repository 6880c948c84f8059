#include "trainers/logs/numbering.h"

#include <algorithm>

#include "conventions/metrics.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A number such as a hash counts nothing, and sums of it could overflow.
bool is_plausible_count(std::optional<std::int64_t> number) {
  constexpr std::int64_t kLargest = std::int64_t{1} << 60;
  return !number || (*number < kLargest && *number > -kLargest);
}

bool is_matched_by_number(const Entry& entry) {
  if (!may_get_scores(entry) || entry.counts == Counts::kPlace) return false;
  return std::ranges::all_of(std::vector{std::optional(entry.step), entry.epoch, entry.logged_step, entry.logged_epoch},
                             is_plausible_count);
}

/// A score in a name is rounded: 0.52 may have been anything from 0.515 to 0.525.
double rounding_of(double score) {
  const std::string spelled = text("{}", score);
  const std::size_t point = spelled.find('.');
  const std::size_t decimals = point == std::string::npos ? 0 : spelled.size() - point - 1;
  return 0.51 * std::pow(10.0, -std::max(2.0, static_cast<double>(decimals)));
}

}  // namespace

SaveNumbering::SaveNumbering(const Listing& listing) : first_number(listing.training.first_number) {
  bool all_count_steps = true;
  std::set<std::int64_t> steps;
  for (const Entry& entry : listing.entries) {
    if (!is_matched_by_number(entry)) continue;
    entries.push_back(&entry);
    steps.insert(entry.step);
    if (entry.counts != Counts::kSteps && entry.state != State::kIncomplete) all_count_steps = false;
    if (entry.counts == Counts::kSaves) counts_saves = true;
    if (entry.logged_step) has_logged_steps = true;
    if (entry.logged_epoch) has_logged_epochs = true;
    if (entry.epoch || entry.logged_epoch || entry.counts == Counts::kEpochs) epochs_are_known = true;
  }
  steps_are_known = has_logged_steps || (all_count_steps && !counts_saves);
  save_count = std::ssize(steps);

  std::map<std::int64_t, const Entry*> by_number;
  for (const Entry* entry : entries) {
    highest_step = std::max(highest_step, step_of(*entry).value_or(0));
    const auto number = epochs_are_known ? epoch_or_number_of(*entry) : entry->step;
    if (number) by_number[*number] = entry;
  }
  if (by_number.empty()) return;
  lowest = highest = by_number.begin()->first;
  for (const auto& [number, entry] : by_number) {
    widest_gap = std::max(widest_gap, number - highest);
    highest = number;
    newest = entry;
  }
}

std::optional<std::int64_t> SaveNumbering::step_of(const Entry& entry) const {
  if (has_logged_steps) return entry.logged_step;
  return entry.step;
}

std::optional<std::int64_t> SaveNumbering::epoch_or_number_of(const Entry& entry) {
  if (entry.epoch) return entry.epoch;
  if (entry.counts != Counts::kSteps) return entry.step;
  return entry.logged_epoch;
}

std::int64_t EpochOffsets::find(const ScoreSeries& series, Unit unit, bool is_only_training) {
  const LogExtent& extent = log_.extent();
  // Epochs in which this metric was not measured count too, unless they may be another training's.
  const bool all_epochs_count = is_only_training && unit == Unit::kEpoch;
  const std::int64_t last_epoch = all_epochs_count ? extent.last_epoch.value_or(series.last) : series.last;
  const bool log_has_zero = series.first == 0 || extent.first_epoch == 0;
  if (!saves_.epochs_are_known && saves_.highest > last_epoch + 2) {
    fail("{}: its epochs end at {}, but the checkpoints go on to {}, so they were not saved once an epoch", log_.path(),
         last_epoch, saves_.newest->name);
  }

  const std::int64_t other_offset = log_has_zero ? 1 : -1;
  std::vector<std::int64_t> offsets = {0, other_offset};
  // The log of a resumed training does not show whether it would have started at 0.
  const bool start_is_lost = !log_has_zero && all_epochs_count && extent.first_epoch > 1 && series.is_dense();
  if (start_is_lost) offsets.push_back(1);
  const auto only_offset_that = [&](const auto& fits) -> std::optional<std::int64_t> {
    if (std::ranges::count_if(offsets, fits) != 1) return std::nullopt;
    return *std::ranges::find_if(offsets, fits);
  };
  if (const auto offset = only_offset_that([&](std::int64_t tried) { return own_scores_agree(unit, tried); }))
    return *offset;

  // "model_0" to "model_4" beside 50 epochs may have been saved every ten.
  const bool may_count_saves = !saves_.epochs_are_known && last_epoch > 2 * (saves_.highest + 1);
  if (!may_count_saves) {
    // With one checkpoint more than the log has epochs, number 0 may be the weights from before the training.
    if (log_has_zero && saves_.lowest == 0 && saves_.highest != last_epoch + 1) return 0;
    const auto gives_every_save_an_epoch = [&](std::int64_t tried) {
      return std::ranges::all_of(saves_.entries, [&](const Entry* entry) {
        const auto number = SaveNumbering::epoch_or_number_of(*entry);
        if (!number) return true;
        return series.find(*number - tried) || (all_epochs_count && extent.epochs.contains(*number - tried));
      });
    };
    if (const auto offset = only_offset_that(gives_every_save_an_epoch)) return *offset;
  }
  ask(text("as epoch {} or as epoch {} of the log", saves_.highest, saves_.highest - offsets.back()), offsets.back());
}

void EpochOffsets::ask(const std::string& ways, std::int64_t other_offset) const {
  fail(
      "{}: it is not clear whether {} is to be read {}\n  hint: give --epoch-offset 0 or --epoch-offset {}: a "
      "checkpoint's number minus its epoch in the log",
      log_.path(), saves_.newest->name, ways, other_offset);
}

bool EpochOffsets::own_scores_agree(Unit unit, std::int64_t offset) {
  const auto [known, is_new] = agreement_.try_emplace({unit, offset});
  if (is_new) {
    known->second = std::ranges::all_of(saves_.entries, [&](const Entry* entry) {
      const auto number = SaveNumbering::epoch_or_number_of(*entry);
      return entry->metrics.empty() || !number || agrees(*entry, unit, *number - offset);
    });
  }
  return known->second;
}

/// Whether a score that the entry already has is one of those that the log has for the epoch.
bool EpochOffsets::agrees(const Entry& entry, Unit unit, std::int64_t epoch) const {
  for (const auto& [name, own_score] : entry.metrics) {
    const double slack = rounding_of(own_score);
    for (MetricId metric = 0; metric < log_.metric_count(); ++metric) {
      if (name != kUnnamedMetric && name != log_.name_of(metric)) continue;
      for (const ScoreSeries& series : log_.track(metric, unit).trainings) {
        const ScoreSeries::Point* point = series.find(epoch);
        if (point && std::fabs(point->value - own_score) <= slack) return true;
      }
    }
  }
  return false;
}

}  // namespace tensorkeep
