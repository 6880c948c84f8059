#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensorkeep/core/matrix.h"

// What every search takes and gives. Scores are natural logarithms, and higher is better.

namespace tensorkeep {

inline constexpr float kImpossible = -std::numeric_limits<float>::infinity();

struct Word {
  std::string text;
  /// The first frame, and the one after the last.
  double start = 0;
  double end = 0;
};

struct Hypothesis {
  /// Without the token that ends it.
  std::vector<int> tokens;
  std::string text;
  double score = 0;
  /// Only from searches that go frame by frame.
  std::vector<Word> words;
  /// The search reached its limit before this reached its end.
  bool cut_off = false;
};

/// Best first.
using Hypotheses = std::vector<Hypothesis>;

inline float log_add(float a, float b) {
  if (a < b) std::swap(a, b);
  // Beyond this gap, the smaller one is lost in rounding.
  return b == kImpossible || a - b > 17 ? a : a + std::log1p(std::exp(b - a));
}

/// Whether they lie between 0 and 1, and add up to about 1.
bool are_probabilities(std::span<const float> scores);

/// `out` may be `scores`. Throws Error for NaN.
void log_softmax(std::span<const float> scores, std::span<float> out);

/// log_softmax(), or just the logarithm where they are_probabilities().
void to_log_probabilities(std::span<const float> scores, std::span<float> out);
Matrix log_probabilities(Matrix scores);

/// The highest `count` values above `floor`, with their indices, highest first. Ties go to the lower index.
void best_of(std::span<const float> values, std::size_t count, float floor, std::vector<std::pair<float, int>>& best);

}  // namespace tensorkeep
