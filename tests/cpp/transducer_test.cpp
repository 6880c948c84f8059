#include "tensorkeep/search/transducer.h"

#include <numeric>
#include <random>

#include "support.h"

namespace tensorkeep::testing {
namespace {

using Emitted = std::vector<int>;
constexpr int kTransducerTokens = 3;

/// Its logits depend on the frame and on all tokens so far. The blank is 0.
class RandomTransducer final : public Transducer {
 public:
  RandomTransducer(std::uint32_t seed, std::size_t frames, std::size_t durations)
      : seed_(seed), frames_(frames), width_(kTransducerTokens + durations) {}

  std::size_t frames() const override { return frames_; }

  int after(int state, int token) override {
    Emitted longer = histories_[state];
    longer.push_back(token);
    histories_.push_back(std::move(longer));
    return static_cast<int>(histories_.size()) - 1;
  }

  Matrix join(std::span<const int> states, std::size_t first_frame, std::size_t count) override {
    Matrix all(states.size() * count, width_);
    for (std::size_t row = 0; row < all.rows; ++row)
      std::ranges::copy(scores(histories_[states[row / count]], first_frame + row % count), all[row].begin());
    return all;
  }

  /// Log-probabilities of the tokens, and then of the durations.
  std::vector<float> scores(const Emitted& history, std::size_t frame) const {
    std::mt19937 random(std::accumulate(history.begin(), history.end(), static_cast<std::uint32_t>(seed_ + 100 * frame),
                                        [](std::uint32_t seed, int token) { return 7919 * seed + token; }));
    std::vector<float> row(width_);
    for (float& score : row) score = std::normal_distribution<float>(0, 2)(random);
    for (const std::span<float> part :
         {std::span(row).first(kTransducerTokens), std::span(row).subspan(kTransducerTokens)}) {
      if (!part.empty()) log_softmax(part, part);
    }
    return row;
  }

 private:
  std::uint32_t seed_;
  std::size_t frames_;
  std::size_t width_;
  std::vector<Emitted> histories_{{}};
};

Vocabulary transducer_tokens() { return Vocabulary({"<blk>", "a", "b"}); }

/// NeMo's loop.
Emitted greedy_by_the_book(const RandomTransducer& model, const TransducerOptions& options) {
  Emitted tokens;
  int in_frame = 0;
  for (std::size_t frame = 0; frame < model.frames();) {
    const std::vector<float> row = model.scores(tokens, frame);
    const auto durations = row.begin() + kTransducerTokens;
    const auto token = static_cast<int>(std::max_element(row.begin(), durations) - row.begin());
    int skip = options.durations.empty() ? 0 : options.durations[std::max_element(durations, row.end()) - durations];
    if (token != 0) tokens.push_back(token);
    if (skip == 0 && (token == 0 || ++in_frame == options.tokens_per_frame)) skip = 1;
    if (skip > 0) in_frame = 0;
    frame += skip;
  }
  return tokens;
}

TEST(TransducerSearch, ABeamOfOneIsGreedy) {
  const TransducerOptions kinds[] = {{}, {.tokens_per_frame = 3}, {.tokens_per_frame = 2, .durations = {0, 1, 4}}};
  for (const TransducerOptions& options : kinds) {
    for (std::uint32_t seed = 0; seed < 20; ++seed) {
      RandomTransducer model(seed, 25, options.durations.size());
      EXPECT_EQ(transducer_search(model, transducer_tokens(), options).tokens, greedy_by_the_book(model, options));
    }
  }
}

TEST(TransducerSearch, AWideBeamFindsTheBestSumOverAlignments) {
  constexpr std::size_t kFrames = 5;
  for (std::uint32_t seed = 0; seed < 10; ++seed) {
    RandomTransducer model(seed, kFrames, 0);
    std::map<Emitted, double> sums{{{}, 1}};
    for (std::size_t frame = 0; frame < kFrames; ++frame) {
      std::map<Emitted, double> next;
      for (const auto& [tokens, probability] : sums) {
        for (int token = 0; token < kTransducerTokens; ++token) {
          Emitted longer = tokens;
          if (token != 0) longer.push_back(token);
          next[longer] += probability * std::exp(model.scores(tokens, frame)[token]);
        }
      }
      sums = std::move(next);
    }
    const auto& [tokens, probability] = *std::ranges::max_element(
        sums, {}, [](const auto& one) { return std::log(one.second) / static_cast<double>(one.first.size() + 2); });
    const Hypothesis best = transducer_search(model, transducer_tokens(), {.beam = 200, .start_length = 2});
    EXPECT_EQ(best.tokens, tokens);
    EXPECT_NEAR(best.score, std::log(probability), 1e-4);
  }
}

}  // namespace
}  // namespace tensorkeep::testing
