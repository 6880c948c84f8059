#include "tensorkeep/search/ctc.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// For each token, its first frame and the one after its last.
using Frames = std::vector<std::pair<int, int>>;

void add_words(Hypothesis& hypothesis, const Frames& frames, const Vocabulary& vocabulary) {
  for (const auto& [first, end] : vocabulary.word_spans(hypothesis.tokens))
    hypothesis.words.push_back({vocabulary.decode(std::span(hypothesis.tokens).subspan(first, end - first)),
                                static_cast<double>(frames[first].first), static_cast<double>(frames[end - 1].second)});
}

/// The likeliest alignment, within a band around a possible one in which token i starts at frame `guide[i]`.
/// Paths that fall `margin` behind are dropped, unless then none is left.
Frames align(const Matrix& scores, const std::vector<int>& tokens, const std::vector<int>& guide, int blank,
             float margin = 20) {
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

/// Prefixes form a tree, so each has one parent: a prefix in the beam gathers from its parent, and a new one comes
/// from one place only. Nothing is hashed or merged, and most extensions are refused by a bound before any work.
class PrefixSearch {
 public:
  PrefixSearch(const Vocabulary& vocabulary, const CtcOptions& options)
      : vocabulary_(vocabulary), options_(options), blank_(*vocabulary.blank()) {
    nodes_.push_back({.words = options.words ? options.words->start() : WordScorer::State(), .place = 0});
    beam_.push_back({.node = 0, .ends_blank = 0, .sound = 0, .score = 0});
  }

  void feed(std::span<const float> frame, int time) {
    next_.clear();
    float best = kImpossible;
    float worst = -kImpossible;
    for (const Beam& one : beam_) {
      next_.push_back(stay(one, frame));
      best = std::max(best, next_.back().score);
      worst = std::min(worst, next_.back().score);
    }
    floor_ = std::max(best - options_.threshold, beam_.size() == options_.beam ? worst : kImpossible);
    float reach = kImpossible;
    float lead = kImpossible;
    for (const Beam& one : beam_)
      std::tie(reach, lead) = std::pair(std::max(reach, bound(one)), std::max(lead, one.score));
    labels_.clear();
    for (int token = 0; token < std::ssize(frame); ++token) {
      if (frame[token] + reach > floor_ && token != blank_ && (may_gain(token) || frame[token] + lead > floor_))
        labels_.emplace_back(frame[token], token);
    }
    std::ranges::sort(labels_, std::greater());
    for (const Beam& one : beam_) extend(one);
    trim();
    for (const Beam& one : beam_) nodes_[one.node].place = -1;
    // Only a lexicon, with labels of probability 0, can leave nothing.
    if (!next_.empty()) beam_.swap(next_);
    for (std::size_t i = 0; i < beam_.size(); ++i) {
      Beam& one = beam_[i];
      if (one.node < 0) {
        one.node = static_cast<int>(nodes_.size());
        nodes_.push_back({one.parent, one.token, time, -1, nodes_[one.parent].first_child, one.words});
        nodes_[one.parent].first_child = one.node;
      }
      nodes_[one.node].place = static_cast<int>(i);
    }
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
  };
  struct Beam {
    /// Negative until a new prefix has survived.
    int node = -1;
    float ends_blank = kImpossible;
    float ends_label = kImpossible;
    float sound = kImpossible;
    float score = kImpossible;
    int parent = -1;
    int token = -1;
    WordScorer::State words;
  };

  float word_score(const WordScorer::State& words) const { return options_.words ? options_.words->score(words) : 0; }
  float bound(const Beam& one) const {
    return one.score + (options_.words ? options_.words->greatest_gain(nodes_[one.node].words) : 0);
  }
  /// Only the end of a word can raise a score.
  bool may_gain(int token) const { return vocabulary_[token].starts_word || vocabulary_[token].ends_word; }
  /// A label after itself needs a blank between.
  float ready_for(const Beam& one, int token) const {
    return nodes_[one.node].token == token ? one.ends_blank : one.sound;
  }

  Beam stay(const Beam& one, std::span<const float> frame) const {
    const Node& node = nodes_[one.node];
    Beam after{.node = one.node, .ends_blank = one.sound + frame[blank_]};
    if (node.parent >= 0) {
      const int parent = nodes_[node.parent].place;
      after.ends_label =
          log_add(one.ends_label, parent < 0 ? kImpossible : ready_for(beam_[parent], node.token)) + frame[node.token];
    }
    after.sound = log_add(after.ends_blank, after.ends_label);
    after.score = after.sound + word_score(node.words);
    return after;
  }

  void extend(const Beam& one) {
    const float most = bound(one);
    for (const auto& [label_score, token] : labels_) {
      if (most + label_score <= floor_) break;
      if (!may_gain(token) && one.score + label_score <= floor_) continue;
      Beam longer{.ends_label = ready_for(one, token) + label_score,
                  .parent = one.node,
                  .token = token,
                  .words = nodes_[one.node].words};
      if (options_.words && !options_.words->advance(longer.words, token)) continue;
      longer.sound = longer.ends_label;
      longer.score = longer.sound + word_score(longer.words);
      if (longer.score <= floor_) continue;
      for (longer.node = nodes_[one.node].first_child; longer.node >= 0 && nodes_[longer.node].token != token;)
        longer.node = nodes_[longer.node].sibling;
      if (longer.node >= 0 && nodes_[longer.node].place >= 0) continue;
      next_.push_back(longer);
      floor_ = std::max(floor_, longer.score - options_.threshold);
      if (next_.size() >= 3 * options_.beam) trim();
    }
  }

  void trim() {
    std::erase_if(next_, [&](const Beam& one) { return one.score < floor_ || one.score == kImpossible; });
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
  std::vector<Node> nodes_;
  std::vector<Beam> beam_;
  std::vector<Beam> next_;
  std::vector<std::pair<float, int>> labels_;
  /// What a prefix must beat to enter the next beam.
  float floor_ = kImpossible;
};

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
  PrefixSearch search(vocabulary, options);
  for (std::size_t t = 0; t < scores.rows; ++t) search.feed(scores[t], static_cast<int>(t));
  return search.results(scores);
}

}  // namespace tensorkeep
