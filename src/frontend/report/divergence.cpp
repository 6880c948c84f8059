#include "frontend/report/divergence.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "conventions/metrics.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

bool is_finite_point(const Curve::Point& point) { return std::isfinite(point.y); }

std::optional<Divergence> ending_not_finite(const Curve& curve, bool is_main) {
  // Under mixed precision a gradient's norm overflows now and then, and that step is only skipped. The score of a
  // class that the data lacks is always NaN.
  constexpr std::ptrdiff_t kLongestHiccup = 2;
  const auto last_finite = std::ranges::find_if(curve.points.rbegin(), curve.points.rend(), is_finite_point);
  const auto length = last_finite - curve.points.rbegin();
  const bool was_ever_finite = last_finite != curve.points.rend();
  if (length == 0 || (!is_main && (!was_ever_finite || length <= kLongestHiccup))) return std::nullopt;
  const Curve::Point first = *last_finite.base();
  return Divergence{first.x, text("{} has been {} since {} {:.0f}", curve.metric,
                                  std::isnan(first.y) ? "NaN" : "infinite", curve.axis, std::floor(first.x))};
}

/// The median of each `length` values, so that a few bad batches count for nothing. The last ends with the values.
std::vector<double> medians_of(std::span<const Curve::Point> points, std::size_t length) {
  std::vector<double> medians;
  std::vector<double> values(length);
  for (points = points.subspan(points.size() % length); !points.empty(); points = points.subspan(length)) {
    std::ranges::transform(points.first(length), values.begin(), &Curve::Point::y);
    const auto middle = values.begin() + static_cast<std::ptrdiff_t>(length / 2);
    std::ranges::nth_element(values, middle);
    medians.push_back(*middle);
  }
  return medians;
}

/// A loss has blown up if it ends at ten times its start. A training loss with many rows has too if it has lost half
/// of all that it had gained; a validation loss does that by overfitting.
std::optional<Divergence> ending_blown_up(const Curve& curve) {
  constexpr std::size_t kManyRows = 100;
  if (mode_from_name(curve.metric) != Mode::kMin) return std::nullopt;
  std::vector<Curve::Point> points;
  std::ranges::copy_if(curve.points, std::back_inserter(points), is_finite_point);
  if (points.size() < 2) return std::nullopt;
  const std::size_t length = std::clamp<std::size_t>(points.size() / 20, 1, 50);
  const std::vector<double> medians = medians_of(points, length);
  const double start = medians.front();
  const double lowest = std::ranges::min(medians);
  if (!(lowest > 0)) return std::nullopt;
  double too_high = 10 * start;
  if (is_training_loss(curve.metric) && points.size() >= kManyRows && lowest < start / 2)
    too_high = (start + lowest) / 2;
  if (medians.back() <= too_high) return std::nullopt;

  const auto has_reached_it = [&](const Curve::Point& point) { return point.y > too_high; };
  // One batch, or two, can be that bad by chance.
  const auto last_rows = std::span(points).last(std::min(points.size(), std::max<std::size_t>(length, 3)));
  const bool is_brief = std::ranges::count_if(last_rows, has_reached_it) < 3;
  if (is_brief && medians.back() < 1000 * start) return std::nullopt;

  // It began where it was last near its lowest.
  const double near = std::min(2 * lowest, too_high);
  const auto last_good = std::ranges::find_if(medians.rbegin(), medians.rend(), [&](double y) { return y <= near; });
  std::size_t first = points.size() - (last_good - medians.rbegin()) * length;
  while (points[first - 1].y > near) --first;
  while (points[first].y <= near) ++first;
  return Divergence{points[first].x,
                    text("{} has risen since {} {:.0f}, from {:.4g} to {:.4g}", curve.metric, curve.axis,
                         std::floor(points[first].x), points[first - 1].y, points.back().y)};
}

}  // namespace

std::optional<Divergence> find_divergence(const Curve& curve, bool ranks) {
  // One term of a loss may well grow, as a KL term does from zero.
  const bool is_main = ranks || is_whole_loss(curve.metric);
  const std::optional<Divergence> not_finite = ending_not_finite(curve, is_main);
  return not_finite || !is_main ? not_finite : ending_blown_up(curve);
}

}  // namespace tensorkeep
