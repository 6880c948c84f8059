#include <numeric>
#include <random>

#include "core/platform.h"
#include "io/process.h"
#include "support.h"
#include "tensorkeep/search/ctc.h"
#include "tensorkeep/search/wfst.h"

namespace tensorkeep::testing {
namespace {

using Labels = std::vector<int>;
constexpr int kBlankAndEnd = 3;

Vocabulary three_labels() { return Vocabulary({"a", "b", " ", ""}); }

Matrix random_scores(std::size_t rows, std::uint32_t seed) {
  std::mt19937 random(seed);
  Matrix scores(rows, 4);
  for (float& score : scores.values) score = std::normal_distribution<float>(0, 2)(random);
  return log_probabilities(scores);
}

/// The probability of each label sequence, summed over every path.
std::map<Labels, double> all_sequences(const Matrix& scores) {
  std::map<Labels, double> sums;
  for (std::size_t path = 0; path < std::size_t{1} << 2 * scores.rows; ++path) {
    Labels labels;
    double total = 0;
    for (std::size_t t = 0; t < scores.rows; ++t) {
      const std::size_t label = path >> 2 * t & 3;
      total += scores[t][label];
      if (label != kBlankAndEnd && (t == 0 || label != (path >> 2 * (t - 1) & 3)))
        labels.push_back(static_cast<int>(label));
    }
    sums[labels] += std::exp(total);
  }
  return sums;
}

/// A decoder whose scores depend on its input and on all tokens so far.
Matrix toy_scores(std::size_t input, const Labels& tokens) {
  return random_scores(1, std::accumulate(tokens.begin(), tokens.end(), static_cast<std::uint32_t>(1000 * input + 1),
                                          [](std::uint32_t seed, int token) { return 5 * seed + token; }));
}

void toy_step(const std::vector<Prefix>& prefixes, Matrix& scores) {
  scores.resize(prefixes.size(), 4);
  for (std::size_t row = 0; row < prefixes.size(); ++row)
    std::ranges::copy(toy_scores(prefixes[row].input, prefixes[row].tokens).values, scores[row].begin());
}

double toy_total(std::size_t input, const Labels& labels) {
  double total = toy_scores(input, labels).values[kBlankAndEnd];
  for (auto next = labels.begin(); next != labels.end(); ++next)
    total += toy_scores(input, {labels.begin(), next}).values[*next];
  return total;
}

std::shared_ptr<const LanguageModel> small_model() {
  const ScratchFile file(
      "\\data\\\nngram 1=6\nngram 2=2\nngram 3=2\n\n\\1-grams:\n-2 <unk>\n-99 <s> -0.5\n-1 </s>\n-0.7 a -0.3\n-0.9 b "
      "-0.2\n-1.1 ab -0.1\n\n"
      "\\2-grams:\n-0.2 <s> a -0.4\n-0.3 a b -0.6\n\n\\3-grams:\n-0.1 <s> a b\n-0.05 b ab a\n\\end\\\n");
  return read_arpa(*local_file_system(), platform::path_of_descriptor(file.descriptor()));
}

TEST(Arpa, BacksOffAlsoPastAContextThatWasPruned) {
  const auto model = small_model();
  const std::vector<std::pair<const char*, std::vector<double>>> cases{
      {"a b", {-0.2, -0.1, -0.6 - 0.2 - 1}},
      {"b ab a", {-0.5 - 0.9, -0.2 - 1.1, -0.05, -0.3 - 1}},
      {"a zz", {-0.2, -0.4 - 0.3 - 2, -1}}};
  for (const auto& [sentence, want] : cases) {
    const std::vector<float> got = model->score_sentence(sentence);
    ASSERT_EQ(got.size(), want.size());
    for (std::size_t i = 0; i < want.size(); ++i)
      EXPECT_NEAR(got[i], want[i] * std::log(10), 1e-5) << sentence << ' ' << i;
  }
}

TEST(Ctc, AWideBeamEqualsBruteForce) {
  const Vocabulary vocabulary = three_labels();
  const auto model = small_model();
  const WordScorer words(vocabulary, model, {{"a", "a"}, {"b", "b"}, {"ab", "ab"}}, {0.7F, 0.3F}, {});
  for (std::uint32_t seed = 0; seed < 20; ++seed) {
    const Matrix scores = random_scores(1 + seed % 6, seed);
    std::pair<double, Labels> plain{-HUGE_VAL, {}};
    std::pair<double, Labels> with_words = plain;
    for (const auto& [labels, probability] : all_sequences(scores)) {
      plain = std::max(plain, {std::log(probability), labels});
      const std::string sentence = vocabulary.decode(labels);
      const auto spoken = words_of(sentence);
      if (std::ranges::any_of(spoken, [](std::string_view word) { return word != "a" && word != "b" && word != "ab"; }))
        continue;
      const std::vector<float> each = model->score_sentence(sentence);
      with_words = std::max(with_words, {std::log(probability) + 0.7 * std::accumulate(each.begin(), each.end(), 0.0) +
                                             0.3 * static_cast<double>(spoken.size()),
                                         labels});
    }
    for (const auto& [want, scorer] :
         {std::pair<decltype(plain), const WordScorer*>(plain, nullptr), {with_words, &words}}) {
      const Hypothesis got =
          ctc_beam_search(scores, vocabulary, {.beam = 2000, .threshold = 1000, .words = scorer}).at(0);
      EXPECT_EQ(got.tokens, want.second) << seed;
      EXPECT_NEAR(got.score, want.first, 1e-4) << seed;
    }
  }
}

TEST(Ctc, WordsHaveTheirFrames) {
  const Labels path{3, 0, 0, 3, 0, 2, 3, 1, 1, 3};
  Matrix scores(path.size(), 4);
  for (std::size_t t = 0; t < path.size(); ++t) scores[t][path[t]] = 6;
  scores = log_probabilities(scores);
  for (const Hypothesis& got : {ctc_greedy(scores, three_labels()), ctc_beam_search(scores, three_labels()).at(0)}) {
    EXPECT_EQ(got.text, "aa b");
    ASSERT_EQ(got.words.size(), 2U);
    EXPECT_EQ(std::vector({got.words[0].start, got.words[0].end, got.words[1].start, got.words[1].end}),
              std::vector<double>({1, 5, 7, 9}));
  }
}

TEST(Attention, AWideBeamWithCtcEqualsBruteForce) {
  const auto penalty = [](std::size_t length) { return static_cast<double>(length + 1); };
  for (std::uint32_t seed = 0; seed < 10; ++seed) {
    const Matrix scores = random_scores(4, seed);
    std::pair<double, Labels> want{-HUGE_VAL, {}};
    for (const auto& [labels, probability] : all_sequences(scores))
      want =
          std::max(want, {(toy_total(0, labels) + 0.6 * std::log(probability)) / penalty(labels.size() + 1), labels});
    const Hypothesis got = beam_search(with_ctc(toy_step, scores, kBlankAndEnd, kBlankAndEnd, 0.6F, 4), {5},
                                       {200, 1, {kBlankAndEnd}, penalty})[0]
                               .at(0);
    EXPECT_EQ(got.tokens, want.second) << seed;
    EXPECT_NEAR(got.score, want.first, 1e-4) << seed;
  }
}

TEST(Attention, NoInputAffectsAnotherAndScoresAreTheModelsOwn) {
  const std::vector<std::size_t> limits{3, 30, 8};
  const BeamOptions options{3, 3, {kBlankAndEnd}};
  const std::vector<Hypotheses> together = beam_search(toy_step, limits, options);
  for (std::size_t input = 0; input < limits.size(); ++input) {
    const auto only = [&](std::vector<Prefix> prefixes, Matrix& scores) {
      for (Prefix& prefix : prefixes) prefix.input = input;
      toy_step(prefixes, scores);
    };
    const Hypotheses alone = beam_search(only, {limits[input]}, options)[0];
    EXPECT_TRUE(std::ranges::equal(alone, together[input], {}, &Hypothesis::tokens, &Hypothesis::tokens));
    for (Hypothesis one : together[input]) {
      if (!one.cut_off) one.tokens.push_back(kBlankAndEnd);
      EXPECT_NEAR(one.score, score_sequences(toy_step, {{input, 0, one.tokens}})[0], 1e-6);
    }
  }
}

TEST(Attention, AModelThatNeverEndsIsCutOff) {
  const auto endless = [](const std::vector<Prefix>& prefixes, Matrix& scores) {
    toy_step(prefixes, scores);
    for (std::size_t row = 0; row < scores.rows; ++row) scores[row][kBlankAndEnd] = -50;
  };
  for (const std::size_t beam : {1, 4}) {
    const Hypothesis got = beam_search(endless, {7}, {beam, 1, {kBlankAndEnd}})[0].at(0);
    EXPECT_TRUE(got.cut_off);
    EXPECT_EQ(got.tokens.size(), 7U);
  }
}

TEST(Scores, AreNormalisedAtAnyWidthAndNaNIsRefused) {
  std::mt19937 random(0);
  for (const std::size_t width : {1, 31, 32, 1000}) {
    Matrix logits(1, width);
    for (float& logit : logits.values) logit = std::normal_distribution<float>(5, 20)(random);
    double sum = 0;
    for (const float logit : logits.values) sum += std::exp(double{logit});
    const Matrix scores = log_probabilities(logits);
    for (std::size_t i = 0; i < width; ++i) EXPECT_NEAR(scores.values[i], logits.values[i] - std::log(sum), 2e-5);
    logits.values[0] = std::nanf("");
    EXPECT_THROW(log_probabilities(logits), Error);
  }
}

}  // namespace
}  // namespace tensorkeep::testing
