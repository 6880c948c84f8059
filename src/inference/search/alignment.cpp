#include "tensorkeep/search/alignment.h"

#include <algorithm>
#include <cstdint>

namespace tensorkeep {

Frames align(const Matrix& scores, const std::vector<int>& tokens, const std::vector<int>& guide, int blank,
             float margin) {
  constexpr int kBand = 64;
  // Odd states are tokens, and even ones the blanks around them.
  const int states = 2 * static_cast<int>(tokens.size()) + 1;
  std::vector<std::uint8_t> steps;
  // For each frame, where in `steps` its state 0 would be.
  std::vector<std::ptrdiff_t> origins;
  std::vector<float> before(states, kImpossible);
  std::vector<float> after = before;
  before[0] = 0;
  int begun = 0;
  int first = 0;
  int last = 0;
  const auto earlier = [&](int state) { return state >= first && state <= last ? before[state] : kImpossible; };
  for (std::size_t t = 0; t < scores.rows && first <= last; ++t) {
    while (begun < std::ssize(guide) && guide[begun] <= static_cast<int>(t)) ++begun;
    const int low = std::max(first, 2 * begun - kBand * 3 / 4);
    const int high = std::min({states - 1, last + 2, 2 * begun + kBand / 4});
    origins.push_back(std::ssize(steps) - low);
    float best = kImpossible;
    for (int state = low; state <= high; ++state) {
      const bool may_skip = state % 2 == 1 && state > 1 && tokens[state / 2] != tokens[state / 2 - 1];
      int step = earlier(state - 1) > earlier(state) ? 1 : 0;
      if (may_skip && earlier(state - 2) > earlier(state - step)) step = 2;
      steps.push_back(step);
      after[state] = earlier(state - step) + std::max(scores[t][state % 2 == 1 ? tokens[state / 2] : blank], -1e4F);
      best = std::max(best, after[state]);
    }
    before.swap(after);
    for (first = low; first <= high && before[first] < best - margin;) ++first;
    for (last = high; last > first && before[last] < best - margin;) --last;
  }
  int state = earlier(states - 2) > earlier(states - 1) ? states - 2 : states - 1;
  if (earlier(state) == kImpossible && std::isfinite(margin)) return align(scores, tokens, guide, blank, -kImpossible);
  Frames frames(tokens.size());
  for (auto t = earlier(state) == kImpossible ? -1 : static_cast<int>(scores.rows) - 1; t >= 0; --t) {
    if (state % 2 == 1) frames[state / 2] = {t, std::max(frames[state / 2].second, t + 1)};
    state -= steps[origins[t] + state];
  }
  return frames;
}

void add_words(Hypothesis& hypothesis, const Frames& frames, const Vocabulary& vocabulary) {
  for (const auto& [first, end] : vocabulary.word_spans(hypothesis.tokens))
    hypothesis.words.push_back({vocabulary.decode(std::span(hypothesis.tokens).subspan(first, end - first)),
                                static_cast<double>(frames[first].first), static_cast<double>(frames[end - 1].second)});
}

}  // namespace tensorkeep
