#include "tensorkeep/search/ctc.h"

#include <array>

#include "tensorkeep/core/text.h"
#include "tensorkeep/search/alignment.h"

namespace tensorkeep {
namespace {

/// log_add() by a table, to within 1e-6. The search spends a tenth of its time in the exact one.
class LogAdder {
 public:
  LogAdder() {
    for (std::size_t i = 0; i < kSteps; ++i) table_[i] = log_add(0, -static_cast<float>(i) / kStepsPerUnit);
  }

  float operator()(float a, float b) const {
    // In this order, the NaN of two impossible scores gives way.
    const float place = std::min(static_cast<float>(kSteps), std::fabs(a - b) * kStepsPerUnit);
    const auto below = static_cast<int>(place);
    return std::max(a, b) + table_[below] + (place - static_cast<float>(below)) * (table_[below + 1] - table_[below]);
  }

 private:
  static constexpr int kStepsPerUnit = 256;
  static constexpr int kSteps = 17 * kStepsPerUnit;
  std::array<float, kSteps + 2> table_{};
};

const LogAdder& log_adder() {
  static const LogAdder kAdder;
  return kAdder;
}

/// Prefixes form a tree, so each has one parent: a prefix in the beam gathers from its parent, and a new one comes
/// from one place only. Nothing is hashed or merged, and most extensions are refused by a bound before any work.
class PrefixSearch {
 public:
  PrefixSearch(const Vocabulary& vocabulary, const CtcOptions& options, std::size_t frames)
      : vocabulary_(vocabulary), options_(options), blank_(*vocabulary.blank()) {
    const bool any_may_gain = options.words && options.words->has_hotwords();
    for (std::size_t token = 0; token < vocabulary.size(); ++token)
      may_gain_.push_back(any_may_gain || vocabulary[token].starts_word || vocabulary[token].ends_word ? 1 : 0);
    nodes_.reserve(8 * frames);
    beam_.push_back({.ends_blank = 0, .sound = 0, .score = 0});
    born_.push_back({.words = options.words ? options.words->start() : WordScorer::State()});
    settle(beam_[0], 0, -1);
  }

  void feed(std::span<const float> frame, int time) {
    next_.resize(beam_.size());
    born_.clear();
    float best = kImpossible;
    float worst = -kImpossible;
    float reach = kImpossible;
    float lead = kImpossible;
    for (std::size_t i = 0; i < beam_.size(); ++i) {
      const Beam& one = beam_[i];
      next_[i] = stay(one, frame);
      best = std::max(best, next_[i].score);
      worst = std::min(worst, next_[i].score);
      reach = std::max(reach, one.score + nodes_[one.node].gain);
      lead = std::max(lead, one.score);
    }
    floor_ = std::max(best - options_.threshold, beam_.size() == options_.beam ? worst : kImpossible);
    labels_.clear();
    for (int token = 0; token < std::ssize(frame); ++token) {
      if (frame[token] + (may_gain_[token] ? reach : lead) > floor_ && token != blank_)
        labels_.emplace_back(frame[token], token);
    }
    std::ranges::sort(labels_, std::greater(), &std::pair<float, int>::first);
    if (!labels_.empty()) extend_all();
    trim();
    for (const Beam& one : beam_) nodes_[one.node].place = -1;
    // Only a lexicon, with labels of probability 0, can leave nothing.
    if (!next_.empty()) beam_.swap(next_);
    for (std::size_t i = 0; i < beam_.size(); ++i) settle(beam_[i], static_cast<int>(i), time);
  }

  Hypotheses results(const Matrix& scores) {
    std::vector<std::tuple<bool, float, int>> ranked;
    for (const Beam& one : beam_) {
      WordScorer::State words = nodes_[one.node].words;
      const bool is_whole = !options_.words || options_.words->finish(words);
      ranked.emplace_back(is_whole, one.sound + words.finished, one.node);
    }
    std::ranges::sort(ranked, std::greater());
    Hypotheses found;
    for (const auto& [is_whole, score, node] : ranked) {
      if (found.size() == options_.n_best || (!is_whole && !found.empty())) break;
      Hypothesis hypothesis = spell(node, scores);
      hypothesis.score = score;
      hypothesis.cut_off = !is_whole;
      if (std::ranges::count(found, hypothesis.text, &Hypothesis::text) == 0) found.push_back(std::move(hypothesis));
    }
    return found;
  }

 private:
  struct Node {
    int parent = -1;
    int token = -1;
    int time = -1;
    int first_child = -1;
    int sibling = -1;
    WordScorer::State words;
    /// Where it is in the beam.
    int place = -1;
    /// What `words` adds to its score, and the most by which the next token could raise that.
    float word_score = 0;
    float gain = 0;
    /// The last token that was tried as the end of its word, and where that led. A pause asks the same each frame.
    int ending = -1;
    std::optional<WordScorer::State> ended;
  };
  struct Beam {
    /// Until a new prefix has survived: the complement of its index in `born_`.
    int node = ~0;
    float ends_blank = kImpossible;
    float ends_label = kImpossible;
    float sound = kImpossible;
    float score = kImpossible;
  };
  struct Birth {
    int parent = -1;
    int token = -1;
    WordScorer::State words;
  };

  float word_score(const WordScorer::State& words) const { return options_.words ? options_.words->score(words) : 0; }
  /// A label after itself needs a blank between.
  float ready_for(const Beam& one, int token) const {
    return nodes_[one.node].token == token ? one.ends_blank : one.sound;
  }

  /// Gives a survivor its place, and a new one its node.
  void settle(Beam& one, int place, int time) {
    if (one.node < 0) {
      const auto& [parent, token, words] = born_[~one.node];
      one.node = static_cast<int>(nodes_.size());
      const int sibling = parent < 0 ? -1 : std::exchange(nodes_[parent].first_child, one.node);
      nodes_.push_back({parent, token, time, -1, sibling, words, place, word_score(words),
                        options_.words ? options_.words->greatest_gain(words) : 0});
    }
    nodes_[one.node].place = place;
  }

  Beam stay(const Beam& one, std::span<const float> frame) const {
    const Node& node = nodes_[one.node];
    Beam after{.node = one.node, .ends_blank = one.sound + frame[blank_]};
    if (node.parent >= 0) {
      const int parent = nodes_[node.parent].place;
      after.ends_label = (parent < 0 ? one.ends_label : add_(one.ends_label, ready_for(beam_[parent], node.token))) +
                         frame[node.token];
    }
    after.sound = add_(after.ends_blank, after.ends_label);
    after.score = after.sound + node.word_score;
    return after;
  }

  /// Nothing if the lexicon bars it.
  std::optional<WordScorer::State> words_after(Node& node, int token) const {
    if (token == node.ending) return node.ended;
    std::optional<WordScorer::State> words = node.words;
    if (options_.words && !options_.words->advance(*words, token)) words.reset();
    if (may_gain_[token]) std::tie(node.ending, node.ended) = std::pair(token, words);
    return words;
  }

  void extend(const Beam& one) {
    Node& node = nodes_[one.node];
    for (const auto& [label_score, token] : labels_) {
      if (one.score + node.gain + label_score <= floor_) break;
      const float sound = ready_for(one, token) + label_score;
      if (sound + node.word_score + (may_gain_[token] ? node.gain : 0) <= floor_) continue;
      int child = node.first_child;
      while (child >= 0 && nodes_[child].token != token) child = nodes_[child].sibling;
      if (child >= 0 && nodes_[child].place >= 0) continue;
      const auto words = child >= 0 ? nodes_[child].words : words_after(node, token);
      if (!words) continue;
      const float score = sound + word_score(*words);
      if (score <= floor_) continue;
      next_.push_back({child >= 0 ? child : ~static_cast<int>(born_.size()), kImpossible, sound, sound, score});
      if (child < 0) born_.push_back({one.node, token, *words});
      floor_ = std::max(floor_, score - options_.threshold);
      if (next_.size() >= 3 * options_.beam) trim();
    }
  }

  void extend_all() {
    // Few can be extended at all, and it is cheaper to list those without a branch than to mispredict for each.
    hopeful_.resize(beam_.size());
    std::size_t count = 0;
    for (const Beam& one : beam_) {
      hopeful_[count] = &one;
      count += one.score + nodes_[one.node].gain + labels_[0].first > floor_ ? 1 : 0;
    }
    for (std::size_t i = 0; i < count; ++i) extend(*hopeful_[i]);
  }

  void trim() {
    // Without a branch, which would be mispredicted half the time.
    const float least = std::max(floor_, std::numeric_limits<float>::lowest());
    std::size_t kept = 0;
    for (const Beam& one : next_) {
      next_[kept] = one;
      kept += one.score >= least ? 1 : 0;
    }
    next_.resize(kept);
    if (next_.size() <= options_.beam) return;
    std::ranges::nth_element(next_, next_.begin() + static_cast<std::ptrdiff_t>(options_.beam) - 1, std::greater(),
                             &Beam::score);
    next_.resize(options_.beam);
    floor_ = next_.back().score;
  }

  Hypothesis spell(int node, const Matrix& scores) const {
    Hypothesis hypothesis;
    std::vector<int> guide;
    for (; node > 0; node = nodes_[node].parent) {
      hypothesis.tokens.push_back(nodes_[node].token);
      guide.push_back(nodes_[node].time);
    }
    std::ranges::reverse(hypothesis.tokens);
    std::ranges::reverse(guide);
    hypothesis.text = vocabulary_.decode(hypothesis.tokens);
    add_words(hypothesis, align(scores, hypothesis.tokens, guide, blank_), vocabulary_);
    if (!options_.words || !options_.words->has_lexicon()) return hypothesis;
    std::vector<std::string> words;
    WordScorer::State state = options_.words->start();
    for (const int token : hypothesis.tokens) options_.words->advance(state, token, &words);
    options_.words->finish(state, &words);
    hypothesis.words.resize(words.size());
    for (std::size_t i = 0; i < words.size(); ++i) hypothesis.words[i].text = words[i];
    hypothesis.text = join(words, " ");
    return hypothesis;
  }

  const Vocabulary& vocabulary_;
  const CtcOptions& options_;
  int blank_;
  const LogAdder& add_ = log_adder();
  /// For each token, whether it can raise a score: without hotwords, only by ending a word.
  std::vector<std::uint8_t> may_gain_;
  std::vector<Node> nodes_;
  std::vector<Beam> beam_;
  std::vector<Beam> next_;
  std::vector<Birth> born_;
  std::vector<const Beam*> hopeful_;
  std::vector<std::pair<float, int>> labels_;
  /// What a prefix must beat to enter the next beam.
  float floor_ = kImpossible;
};

/// A hotword's weight would pay for letters that were not said, and turn each "the" into "then". The floor is
/// pyctcdecode's.
std::vector<float> without_unlikely_labels(std::span<const float> frame) {
  const float floor = std::min(-5.0F, std::ranges::max(frame));
  std::vector<float> likely(frame.begin(), frame.end());
  std::ranges::replace_if(likely, [floor](float score) { return score < floor; }, kImpossible);
  return likely;
}

void require_fit(const Matrix& scores, const Vocabulary& vocabulary) {
  if (scores.columns != vocabulary.size() || !vocabulary.blank())
    fail<MismatchError>("the scores are {} wide, but the vocabulary has {} labels and {} blank", scores.columns,
                        vocabulary.size(), vocabulary.blank() ? "a" : "no");
}

}  // namespace

Hypothesis ctc_greedy(const Matrix& scores, const Vocabulary& vocabulary) {
  require_fit(scores, vocabulary);
  Hypothesis hypothesis;
  Frames frames;
  int previous = -1;
  for (int t = 0; t < static_cast<int>(scores.rows); ++t) {
    const auto label = static_cast<int>(std::ranges::max_element(scores[t]) - scores[t].begin());
    hypothesis.score += scores[t][label];
    if (label != vocabulary.blank() && label != previous) {
      hypothesis.tokens.push_back(label);
      frames.emplace_back(t, t);
    }
    if (label != vocabulary.blank()) frames.back().second = t + 1;
    previous = label;
  }
  hypothesis.text = vocabulary.decode(hypothesis.tokens);
  add_words(hypothesis, frames, vocabulary);
  return hypothesis;
}

Hypotheses ctc_beam_search(const Matrix& scores, const Vocabulary& vocabulary, const CtcOptions& options) {
  require_fit(scores, vocabulary);
  if (options.beam == 0) fail("the beam must hold at least one prefix");
  PrefixSearch search(vocabulary, options, scores.rows);
  // A lexicon may leave only unlikely labels.
  const bool bars_unlikely = options.words && options.words->has_hotwords() && !options.words->has_lexicon();
  std::vector<float> likely;
  for (std::size_t t = 0; t < scores.rows; ++t) {
    if (bars_unlikely) likely = without_unlikely_labels(scores[t]);
    search.feed(bars_unlikely ? likely : scores[t], static_cast<int>(t));
  }
  return search.results(scores);
}

}  // namespace tensorkeep
