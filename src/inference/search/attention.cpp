#include "tensorkeep/search/attention.h"

#include <utility>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

void take_step(const Step& step, const std::vector<Prefix>& prefixes, Matrix& scores) {
  step(prefixes, scores);
  if (scores.rows != prefixes.size())
    fail<MismatchError>("the model gave {} rows of scores for {} prefixes", scores.rows, prefixes.size());
}

class BeamSearch {
 public:
  BeamSearch(const std::vector<std::size_t>& limits, const BeamOptions& options)
      : limits_(limits), options_(options), finished_(limits.size()) {
    for (std::size_t input = 0; input < limits.size(); ++input) live_.push_back({input, input});
    totals_.resize(live_.size());
  }

  std::vector<Hypotheses> run(const Step& step) {
    while (!live_.empty()) {
      take_step(step, live_, scores_);
      for (std::size_t first = 0, end = 0; first < live_.size(); first = end) {
        while (end < live_.size() && live_[end].input == live_[first].input) ++end;
        advance(first, end);
      }
      live_ = std::exchange(next_, {});
      totals_ = std::exchange(next_totals_, {});
    }
    for (Hypotheses& finished : finished_) finished.resize(std::min(finished.size(), options_.n_best));
    return std::move(finished_);
  }

 private:
  struct Candidate {
    double total;
    std::size_t row;
    int token;
  };

  /// Twice the beam, so that a beam's worth go on even if each row's end is among them.
  std::vector<Candidate> candidates(std::size_t first, std::size_t end) {
    const std::size_t count =
        options_.beam == 1 ? 1 : options_.beam * (1 + std::max<std::size_t>(options_.ends.size(), 1));
    std::vector<Candidate> all;
    for (std::size_t row = first; row < end; ++row) {
      best_of(scores_[row], count,
              all.size() == count ? static_cast<float>(all.back().total - totals_[row]) : kImpossible, best_);
      for (const auto& [score, token] : best_) all.push_back({totals_[row] + score, row, token});
      std::ranges::stable_sort(all, std::greater(), &Candidate::total);
      all.resize(std::min(all.size(), count));
    }
    return all;
  }

  void advance(std::size_t first, std::size_t end) {
    const std::size_t input = live_[first].input;
    const std::size_t length = live_[first].tokens.size() + 1;
    Hypotheses& finished = finished_[input];
    std::vector<Candidate> going_on;
    for (const Candidate& candidate : candidates(first, end)) {
      const bool ends = std::ranges::count(options_.ends, candidate.token) > 0;
      if (!ends && length < limits_[input]) {
        if (going_on.size() < options_.beam) going_on.push_back(candidate);
        continue;
      }
      finished.push_back({.tokens = live_[candidate.row].tokens,
                          .score = candidate.total / options_.length_penalty(length),
                          .cut_off = !ends && !options_.ends.empty()});
      if (!ends) finished.back().tokens.push_back(candidate.token);
    }
    std::ranges::stable_sort(finished, std::greater(), &Hypothesis::score);
    const std::size_t kept = options_.stops_early ? std::max(options_.beam, options_.n_best) : options_.n_best;
    finished.resize(std::min(finished.size(), kept));
    if (options_.stops_early && finished.size() == kept && !going_on.empty() &&
        going_on[0].total / options_.length_penalty(length) <= finished.back().score)
      return;
    // Totals only fall, so a prefix that could not catch up even at the longest length is dropped.
    const double to_beat = finished.size() >= options_.n_best ? finished[options_.n_best - 1].score : kImpossible;
    for (const Candidate& candidate : going_on) {
      if (candidate.total / options_.length_penalty(limits_[input]) <= to_beat) break;
      next_.push_back({input, candidate.row, live_[candidate.row].tokens});
      next_.back().tokens.push_back(candidate.token);
      next_totals_.push_back(candidate.total);
    }
  }

  const std::vector<std::size_t>& limits_;
  const BeamOptions& options_;
  std::vector<Hypotheses> finished_;
  std::vector<Prefix> live_;
  std::vector<Prefix> next_;
  std::vector<double> totals_;
  std::vector<double> next_totals_;
  Matrix scores_;
  std::vector<std::pair<float, int>> best_;
};

/// For a prefix and each number of frames, the probability that those spell it and end in a label, or in a blank.
struct CtcPrefix {
  std::vector<float> ends_label;
  std::vector<float> ends_blank;
  int last = -1;
  /// Of all label sequences that start so.
  float total = 0;

  float ready_for(int token, std::size_t frames) const {
    return token == last ? ends_blank[frames] : log_add(ends_blank[frames], ends_label[frames]);
  }

  float total_with(int token, const Matrix& scores) const {
    float sum = kImpossible;
    for (std::size_t t = 0; t < scores.rows; ++t) sum = log_add(sum, ready_for(token, t) + scores[t][token]);
    return sum;
  }

  static CtcPrefix after(const CtcPrefix* parent, int token, const Matrix& scores, int blank) {
    CtcPrefix prefix{{kImpossible}, {parent ? kImpossible : 0}, token, parent ? parent->total_with(token, scores) : 0};
    for (std::size_t t = 0; t < scores.rows; ++t) {
      prefix.ends_blank.push_back(prefix.ready_for(-2, t) + scores[t][blank]);
      prefix.ends_label.push_back(parent ? log_add(prefix.ends_label[t], parent->ready_for(token, t)) + scores[t][token]
                                         : kImpossible);
    }
    return prefix;
  }
};

}  // namespace

std::vector<Hypotheses> beam_search(const Step& step, const std::vector<std::size_t>& limits,
                                    const BeamOptions& options) {
  if (options.beam == 0 || options.n_best == 0) fail("the beam, and the number of results, must be at least 1");
  return BeamSearch(limits, options).run(step);
}

std::vector<double> score_sequences(const Step& step, const std::vector<Prefix>& sequences) {
  std::vector<double> totals(sequences.size());
  std::vector<std::size_t> rows;
  rows.reserve(sequences.size());
  for (const Prefix& sequence : sequences) rows.push_back(sequence.input);
  Matrix scores;
  for (std::size_t length = 0;; ++length) {
    std::vector<Prefix> prefixes;
    for (std::size_t i = 0; i < sequences.size(); ++i) {
      const std::vector<int>& tokens = sequences[i].tokens;
      if (length < tokens.size())
        prefixes.push_back({sequences[i].input,
                            std::exchange(rows[i], prefixes.size()),
                            {tokens.begin(), tokens.begin() + static_cast<std::ptrdiff_t>(length)}});
    }
    if (prefixes.empty()) return totals;
    take_step(step, prefixes, scores);
    for (std::size_t i = 0; i < sequences.size(); ++i) {
      if (length >= sequences[i].tokens.size()) continue;
      const int token = sequences[i].tokens[length];
      if (std::cmp_greater_equal(token, scores.columns))
        fail<MismatchError>("the model has {} classes, so no token {}", scores.columns, token);
      totals[i] += scores[rows[i]][token];
    }
  }
}

Step fused(Step step, Step other, float weight) {
  return [step = std::move(step), other = std::move(other), weight, more = Matrix()](
             const std::vector<Prefix>& prefixes, Matrix& scores) mutable {
    take_step(step, prefixes, scores);
    take_step(other, prefixes, more);
    if (more.columns != scores.columns)
      fail<MismatchError>("the model has {} classes, but the language model {}", scores.columns, more.columns);
    for (std::size_t i = 0; weight != 0 && i < scores.values.size(); ++i) scores.values[i] += weight * more.values[i];
  };
}

Step with_ctc(Step step, const Matrix& scores, int blank, int end, float weight, std::size_t candidates) {
  return [=, &scores, step = std::move(step), before = std::vector<CtcPrefix>()](const std::vector<Prefix>& prefixes,
                                                                                 Matrix& out) mutable {
    take_step(step, prefixes, out);
    if (out.columns != scores.columns)
      fail<MismatchError>("the decoder has {} classes, but the CTC scores {}", out.columns, scores.columns);
    std::vector<CtcPrefix> now;
    std::vector<std::pair<float, int>> best;
    for (std::size_t row = 0; row < prefixes.size(); ++row) {
      const std::vector<int>& tokens = prefixes[row].tokens;
      const CtcPrefix& prefix =
          now.emplace_back(CtcPrefix::after(tokens.empty() ? nullptr : &before[prefixes[row].parent],
                                            tokens.empty() ? -1 : tokens.back(), scores, blank));
      best_of(out[row], candidates, kImpossible, best);
      const float ending = out[row][end] + weight * (prefix.ready_for(-2, scores.rows) - prefix.total);
      std::ranges::fill(out[row], kImpossible);
      for (const auto& [score, token] : best) {
        if (token != blank) out[row][token] = score + weight * (prefix.total_with(token, scores) - prefix.total);
      }
      out[row][end] = ending;
    }
    before = std::move(now);
  };
}

Step ngram_step(std::shared_ptr<const LanguageModel> model, const Vocabulary& vocabulary, int end) {
  std::vector<int> by_name(vocabulary.size(), LanguageModel::kUnknown);
  std::vector<int> by_number = by_name;
  for (int id = LanguageModel::kFirstWord; id < std::ssize(model->words()); ++id) {
    const std::string& word = model->words()[id];
    const std::int64_t number = word == "<space>" ? 0 : parse_int(word).value_or(-1);
    if (const auto token = vocabulary.find({word})) by_name[*token] = id;
    if (number >= 0 && number < std::ssize(by_number)) by_number[number] = id;
  }
  const auto known = [](const std::vector<int>& words) {
    return words.size() - std::ranges::count(words, LanguageModel::kUnknown);
  };
  std::vector<int> words = known(by_name) >= known(by_number) ? by_name : by_number;
  if (const std::size_t listed = model->words().size() - LanguageModel::kFirstWord; 2 * known(words) < listed)
    fail<MismatchError>(
        "low coverage: only {} of the language model's {} words are tokens of the model or their ids; it has {}",
        known(words), listed, some_of({model->words().begin() + LanguageModel::kFirstWord, model->words().end()}));
  words.at(end) = LanguageModel::kSentenceEnd;
  return [model = std::move(model), words, before = std::vector<LanguageModel::State>()](
             const std::vector<Prefix>& prefixes, Matrix& scores) mutable {
    std::vector<LanguageModel::State> now;
    scores.resize(prefixes.size(), words.size());
    for (const Prefix& prefix : prefixes) {
      now.push_back(prefix.tokens.empty() ? model->start()
                                          : model->score(before[prefix.parent], words[prefix.tokens.back()]).next);
      std::ranges::transform(words, scores[now.size() - 1].begin(),
                             [&](int word) { return model->score(now.back(), word).log_probability; });
    }
    before = std::move(now);
  };
}

}  // namespace tensorkeep
