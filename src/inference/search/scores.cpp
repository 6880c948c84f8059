#include "tensorkeep/search/scores.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/simd.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kLanes = 32;

/// Folds in a fixed number of lanes, so that it vectorises, and gives the same bits at any width.
template <class Map, class Fold>
float fold_lanes(std::span<const float> values, float start, const Map& map, const Fold& fold) {
  std::array<float, kLanes> lanes{};
  lanes.fill(start);
  std::size_t at = 0;
  for (; at + kLanes <= values.size(); at += kLanes) {
#pragma GCC unroll 1
    for (std::size_t i = 0; i < kLanes; ++i) lanes[i] = fold(lanes[i], map(values[at + i]));
  }
  for (; at < values.size(); ++at) start = fold(start, map(values[at]));
  for (const float lane : lanes) start = fold(start, lane);
  return start;
}

/// exp(x) for x <= 0, to about 1e-7, in operations that vectorise. NaN stays NaN.
float exp_of_negative(float x) {
  constexpr float kRounder = 12582912;
  x = x < -80 ? -80 : x;
  const float shifted = x * 1.44269504F + kRounder;
  const float n = shifted - kRounder;
  const float r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const float series =
      1 + r * (1 + r * (0.5F + r * (0.16666667F + r * (0.041666668F + r * (0.008333334F + r * 0.0013888889F)))));
  return series * std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23);
}

}  // namespace

bool are_probabilities(std::span<const float> scores) {
  double sum = 0;
  for (const float score : scores) {
    if (score < 0 || score > 1) return false;
    sum += score;
  }
  return std::abs(sum - 1) < 0.01;
}

void log_softmax(std::span<const float> scores, std::span<float> out) {
  const float total = vectorised([=] {
    const float top = fold_lanes(scores, kImpossible, std::identity(), [](float a, float b) { return a > b ? a : b; });
    const float sum = fold_lanes(scores, 0, [=](float score) { return exp_of_negative(score - top); }, std::plus());
    const float log_sum = std::log(sum);
    for (std::size_t i = 0; i < scores.size(); ++i) out[i] = scores[i] - top - log_sum;
    return sum;
  });
  if (std::isnan(total)) fail("the scores hold NaN or infinity");
}

void to_log_probabilities(std::span<const float> scores, std::span<float> out) {
  if (are_probabilities(scores)) {
    std::ranges::transform(scores, out.begin(), [](float probability) { return std::log(probability); });
  } else {
    log_softmax(scores, out);
  }
}

Matrix log_probabilities(Matrix scores) {
  // One row of logits may look like probabilities by chance.
  bool all_probabilities = true;
  for (std::size_t row = 0; row < scores.rows; ++row)
    all_probabilities = all_probabilities && are_probabilities(scores[row]);
  for (std::size_t row = 0; row < scores.rows; ++row)
    (all_probabilities ? to_log_probabilities : log_softmax)(scores[row], scores[row]);
  return scores;
}

void best_of(std::span<const float> values, std::size_t count, float floor, std::vector<std::pair<float, int>>& best) {
  constexpr std::size_t kStride = 256;
  const auto keep_best = [&] {
    std::ranges::sort(best, [](const auto& a, const auto& b) {
      return a.first > b.first || (a.first == b.first && a.second < b.second);
    });
    best.resize(std::min(best.size(), count));
    if (best.size() == count) floor = best.back().first;
  };
  best.clear();
  for (std::size_t start = 0; start < values.size(); start += kStride) {
    const auto part = values.subspan(start, std::min(kStride, values.size() - start));
    const int above = vectorised([=] {
      int found = 0;
      for (const float value : part) found += value > floor ? 1 : 0;
      return found;
    });
    for (std::size_t i = 0; above > 0 && i < part.size(); ++i) {
      if (part[i] > floor) best.emplace_back(part[i], static_cast<int>(start + i));
    }
    if (best.size() > 2 * count) keep_best();
  }
  keep_best();
}

}  // namespace tensorkeep
