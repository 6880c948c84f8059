#include "trainers/logs/digest.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/limits.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/log.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kMostTrainings = 100;
/// No log counts further, so sums of numbers within this cannot overflow.
constexpr std::int64_t kLargestCount = std::int64_t{1} << 60;

bool same_bits(double a, double b) { return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b); }

/// Whether a row is one from before, printed again, as in a summary at the end.
bool is_printed_again(const ScoreTrack& track, std::int64_t position, double value) {
  return std::ranges::any_of(track.trainings, [&](const ScoreSeries& series) {
    if (position == series.first && same_bits(value, series.first_value)) return true;
    const ScoreSeries::Point* point = series.find(position);
    return point && same_bits(point->value, value);
  });
}

/// A trainer that loads its best at the end, and evaluates again, logs that save's score under the last step.
void undo_final_repeat(ScoreSeries& series) {
  if (!series.replaced_at_last) return;
  double& last = series.points.at(series.last).value;
  const auto is_same_as_last = [&](const auto& one) {
    return one.first < series.last && same_bits(one.second.value, last);
  };
  if (std::ranges::any_of(series.points, is_same_as_last)) last = *series.replaced_at_last;
}

}  // namespace

bool may_get_scores(const Entry& entry) { return entry.state != State::kLeftover && entry.state != State::kAbandoned; }

const ScoreSeries::Point* ScoreSeries::find(std::int64_t position) const {
  const auto found = points.find(position);
  return found == points.end() ? nullptr : &found->second;
}

LogDigest::LogDigest(std::string path, const Listing& listing, const RunOptions& options)
    : chosen_training(options.training), path_(std::move(path)), folder_name_(base_name(spelled_out(listing.folder))) {
  for (const Entry& entry : listing.entries) {
    if (!may_get_scores(entry)) continue;
    named_scores_.try_emplace(entry.name);
    for (const auto number : {std::optional(entry.step), entry.epoch, entry.logged_step, entry.logged_epoch})
      want_around(number, options);
    if (entry.counts == Counts::kSaves && entry.step < kLargestCount)
      highest_ordinal_ = std::max(highest_ordinal_, entry.step + 1);
    if (entry.usable()) oldest_save_time_ = std::min(oldest_save_time_, entry.time);
  }
}

/// One side may count from 0 and the other from 1.
void LogDigest::want_around(std::optional<std::int64_t> number, const RunOptions& options) {
  if (!number || *number > kLargestCount || *number < -kLargestCount) return;
  wanted_.insert({*number - 1, *number, *number + 1, *number - options.epoch_offset.value_or(0)});
}

LogDigest::Place LogDigest::place_of(std::int64_t position, Gap& gap) const {
  if (position > gap.after && position < gap.before) return {position, false};
  const auto next = wanted_.lower_bound(position);
  if (next != wanted_.end() && *next == position) return {position, true};
  gap = {.after = next == wanted_.begin() ? INT64_MIN : *std::prev(next),
         .before = next == wanted_.end() ? INT64_MAX : *next};
  return {position, false};
}

void LogDigest::add(const LogRow& row) {
  ++rows_;
  extend(row);
  if (!row.checkpoint.empty()) {
    const auto named = named_scores_.find(row.checkpoint);
    if (named == named_scores_.end()) return;
    for (const LogRow::Score& score : row.scores) named->second[name_of(score.metric)] = score.value;
    return;
  }
  const Place step = row.step ? place_of(*row.step, gap_of_steps_) : Place();
  const Place epoch = row.epoch ? place_of(*row.epoch, gap_of_epochs_) : Place();
  if (epoch.is_wanted) extent_.epochs.insert(epoch.position);
  for (const LogRow::Score& score : row.scores) {
    if (score.metric >= metrics_.size()) metrics_.resize(score.metric + 1);
    Tracks& tracks = metrics_[score.metric];
    const bool is_new_by_step = row.step && add_score(tracks.by_step, step, score.value, row);
    const bool is_new_by_epoch = row.epoch && add_score(tracks.by_epoch, epoch, score.value, row);
    if (all_rows && (is_new_by_step || is_new_by_epoch))
      all_rows->add(score.metric, {rows_, row.step, row.epoch, score.value});
  }
}

void LogDigest::extend(const LogRow& row) {
  if (!row.scores.empty()) extent_.has_scores = true;
  if (row.step != row.epoch) extent_.steps_equal_epochs = false;
  if (row.step) extent_.last_step = std::max(*row.step, extent_.last_step.value_or(*row.step));
  if (row.step_column == Column::kCallCount) extent_.steps_count_calls = true;
  if (!row.epoch) return;
  extent_.first_epoch = std::min(*row.epoch, extent_.first_epoch.value_or(*row.epoch));
  extent_.last_epoch = std::max(*row.epoch, extent_.last_epoch.value_or(*row.epoch));
  if (!row.step) return;
  if (previous_epoch_and_step_) {
    const auto [epoch, step] = *previous_epoch_and_step_;
    if (*row.epoch > epoch && *row.step < step) extent_.steps_restart = true;
  }
  previous_epoch_and_step_ = {*row.epoch, *row.step};
}

bool LogDigest::add_score(ScoreTrack& track, Place place, double value, const LogRow& row) {
  const std::int64_t position = place.position;
  const bool goes_back = !track.trainings.empty() && position < track.previous_position;
  if ((goes_back || track.is_reprinting) && is_printed_again(track, position, value)) {
    track.is_reprinting = true;
    return false;
  }
  // Of other rows too little was kept to tell.
  if (place.is_wanted) track.is_reprinting = false;
  const bool starts_training = track.trainings.empty() || (goes_back && position <= track.trainings.back().first);
  if (starts_training && track.trainings.size() == kMostTrainings) {
    track.has_too_many_trainings = true;
  } else if (starts_training) {
    track.trainings.push_back(
        {.first = position, .last = position - 1, .first_value = value, .first_line = row.line, .first_row = rows_});
  }
  track.previous_position = position;
  track.previous_row = rows_;

  ScoreSeries& series = track.trainings.back();
  series.last_value = value;
  series.written_until = file_modified_;
  const bool is_at_same_step = std::exchange(series.step_of_last_row, row.step) == row.step;
  series.replaced_at_last.reset();
  if (position > series.last) {
    series.last = position;
    ++series.count;
    const bool ordinal_is_wanted = series.count <= highest_ordinal_ && wanted_.contains(series.count);
    if (place.is_wanted || ordinal_is_wanted) keep(series, position, {value, row.epoch, series.count, row.step});
  } else if (place.is_wanted || highest_ordinal_ > 0) {
    if (const auto kept = series.points.find(position); kept != series.points.end()) {
      if (position == series.last && is_at_same_step) series.replaced_at_last = kept->second.value;
      kept->second.value = value;
      kept->second.step = row.step;
      if (row.epoch) kept->second.epoch = row.epoch;
    } else if (place.is_wanted) {
      keep(series, position, {.value = value, .epoch = row.epoch, .step = row.step});
    }
  }
  return true;
}

void LogDigest::finish() {
  for (Tracks& tracks : metrics_) {
    std::ranges::for_each(tracks.by_step.trainings, undo_final_repeat);
    std::ranges::for_each(tracks.by_epoch.trainings, undo_final_repeat);
  }
}

void LogDigest::keep(ScoreSeries& series, std::int64_t position, const ScoreSeries::Point& point) {
  if (++points_kept_ > limits::kScores) fail("it has more than the limit of {} scores for the saves", limits::kScores);
  series.points.emplace_hint(series.points.end(), position, point);
}

void LogDigest::add_save(std::string_view folder_name) {
  const bool is_here = folder_name == folder_name_;
  if (is_here && rows_ > 0) extent_.any_saved_here = true;
  for (Tracks& tracks : metrics_) {
    for (ScoreTrack* track : {&tracks.by_step, &tracks.by_epoch}) {
      if (track->trainings.empty() || track->previous_row != rows_) continue;
      ++track->trainings.back().announced_saves;
      if (is_here) track->trainings.back().saved_here = true;
    }
  }
}

}  // namespace tensorkeep
