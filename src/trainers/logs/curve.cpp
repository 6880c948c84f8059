#include "trainers/logs/curve.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/match.h"

namespace tensorkeep {
namespace {

using StoredRows = std::span<const RowStore::Row>;

StoredRows rows_of_training(StoredRows rows, const ScoreTrack& track, const ScoreSeries& series) {
  const auto start_of = [&](const ScoreSeries& one) {
    return std::ranges::lower_bound(rows, one.first_row, {}, &RowStore::Row::number);
  };
  const bool is_last = &series == &track.trainings.back();
  return {start_of(series), is_last ? rows.end() : start_of(*(&series + 1))};
}

/// Steps are finer than epochs, where they count through the whole training.
Unit unit_to_draw_by(StoredRows rows, const SavesInLog& saves, const LogExtent& extent) {
  const auto with_step = std::ranges::count_if(rows, [](const auto& row) { return row.step.has_value(); });
  const auto with_epoch = std::ranges::count_if(rows, [](const auto& row) { return row.epoch.has_value(); });
  if (with_epoch == 0) return Unit::kStep;
  if (extent.steps_equal_epochs) return saves.unit;
  return !extent.steps_restart && with_step >= with_epoch ? Unit::kStep : Unit::kEpoch;
}

void add_logged_point(Curve& curve, Curve::Point point) {
  constexpr std::ptrdiff_t kMostRowsOvertaken = 2;
  std::vector<Curve::Point>& points = curve.points;
  if (points.empty() || point.x >= points.back().x) {
    points.push_back(point);
    return;
  }
  const auto later = std::ranges::lower_bound(points, point.x, {}, &Curve::Point::x);
  // Evaluators that work side by side may finish out of turn.
  if (later->x != point.x && points.end() - later <= kMostRowsOvertaken) {
    points.insert(later, point);
    return;
  }
  curve.superseded.emplace_back(later == points.begin() ? later : later - 1, points.end());
  points.erase(later, points.end());
  points.push_back(point);
}

/// A loss that is logged ten times in epoch 3 is drawn at 3.0, 3.1 and so on.
void spread_within_positions(std::vector<Curve::Point>& points) {
  std::size_t repeats = 0;
  for (std::size_t i = 1; i < points.size(); ++i) {
    if (points[i].x == points[i - 1].x) ++repeats;
  }
  if (2 * repeats < points.size()) return;
  for (auto start = points.begin(); start != points.end();) {
    const auto end = std::ranges::upper_bound(start, points.end(), start->x, {}, &Curve::Point::x);
    for (auto point = start; point != end; ++point)
      point->x += static_cast<double>(point - start) / static_cast<double>(end - start);
    start = end;
  }
}

/// The x of the last row at a step or an epoch, whose rows may have been spread.
double x_of_last_row(const Curve& curve, std::int64_t position) {
  const auto x = static_cast<double>(position);
  const auto next = std::ranges::lower_bound(curve.points, x + 1, {}, &Curve::Point::x);
  return next == curve.points.begin() ? x : std::max(x, (next - 1)->x);
}

Curve curve_of_rows(StoredRows rows, const SavesInLog& saves, const LogExtent& extent) {
  const bool is_by_step = unit_to_draw_by(rows, saves, extent) == Unit::kStep;
  Curve curve{.axis = is_by_step ? "step" : "epoch"};
  for (const RowStore::Row& row : rows) {
    if (const auto position = is_by_step ? row.step : row.epoch)
      add_logged_point(curve, {static_cast<double>(*position), row.value});
  }
  spread_within_positions(curve.points);
  for (const auto& [entry, point] : saves.points) {
    if (const auto position = is_by_step ? point.step : point.epoch)
      curve.put_save(entry, {x_of_last_row(curve, *position), point.value});
  }
  return curve;
}

}  // namespace

void Curve::put_save(std::size_t entry, Point point) {
  saves[entry] = point;
  const auto at_x = std::ranges::equal_range(points, point.x, {}, &Point::x);
  const auto is_same = [&](Point other) { return other.y == point.y || (std::isnan(other.y) && std::isnan(point.y)); };
  if (std::ranges::none_of(at_x, is_same)) points.insert(at_x.end(), point);
}

std::vector<Curve> curves_of_log(const LogDigest& log, const Listing& listing, const RunOptions& options,
                                 std::vector<std::string>& notes) {
  if (!log.all_rows) return {};
  const std::vector<RowStore::Metric>& stored = log.all_rows->metrics();
  const std::vector<SavesInLog> saves = find_saves_in_log(log, listing, options);
  std::vector<Curve> curves;
  std::string other_trainings;
  for (MetricId metric = 0; metric < stored.size(); ++metric) {
    const ScoreSeries* series = saves[metric].series;
    if (!series) continue;
    const ScoreTrack& track = log.track(metric, saves[metric].unit);
    Curve curve = curve_of_rows(rows_of_training(stored[metric].rows, track, *series), saves[metric], log.extent());
    if (curve.points.empty()) continue;
    curve.metric = log.name_of(metric);
    curve.source = base_name(log.path());
    curve.is_thinned = stored[metric].is_thinned;
    curves.push_back(std::move(curve));
    if (track.trainings.size() > 1 && other_trainings.empty()) {
      other_trainings = text("{}: it holds {} trainings, of which number {} is drawn; --training chooses another",
                             log.path(), track.trainings.size(), series - track.trainings.data() + 1);
    }
  }
  if (!other_trainings.empty()) notes.push_back(other_trainings);
  return curves;
}

}  // namespace tensorkeep
