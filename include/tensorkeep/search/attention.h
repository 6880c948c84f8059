#pragma once

#include <functional>

#include "tensorkeep/search/language_model.h"
#include "tensorkeep/search/scores.h"
#include "tensorkeep/search/vocabulary.h"

// Search for models that give one token at a time.

namespace tensorkeep {

struct Prefix {
  /// Which of the batch's inputs it answers.
  std::size_t input = 0;
  /// The row of the call before that it extends by one token, for a model that keeps a cache. At first, `input`.
  std::size_t parent = 0;
  /// What has been chosen so far. All prefixes of one call are equally long, and at first empty.
  std::vector<int> tokens;
};

/// Writes, for each prefix, a row of the next token's log-probabilities.
using Step = std::function<void(const std::vector<Prefix>&, Matrix&)>;

struct BeamOptions {
  /// 1 is greedy search.
  std::size_t beam = 4;
  std::size_t n_best = 1;
  /// The tokens that end a sequence. With none, each runs to its limit.
  std::vector<int> ends;
  /// What a log-probability is divided by, given the length with the end. It must not fall as that grows.
  std::function<double(std::size_t)> length_penalty = [](std::size_t) { return 1.0; };
  /// Stops once a beam's worth have ended that all score better than the best prefix does so far, as Athena and
  /// Transformers do. Where the penalty is the length itself, a phrase repeated to the limit would otherwise win.
  bool stops_early = false;
};

/// Searches for all inputs at once; none affects another's result. Input i gets at most `limits[i]` tokens.
std::vector<Hypotheses> beam_search(const Step& step, const std::vector<std::size_t>& limits,
                                    const BeamOptions& options);

/// The log-probability of each prefix's tokens, for its input.
std::vector<double> score_sequences(const Step& step, const std::vector<Prefix>& sequences);

/// Adds `weight` times another model's scores.
Step fused(Step step, Step other, float weight);

/// Adds `weight` times the change in CTC's probability of the prefix, for the best `candidates` tokens and the end,
/// and bars the rest. For one input. `scores` must outlive the result.
Step with_ctc(Step step, const Matrix& scores, int blank, int end, float weight, std::size_t candidates);

/// An n-gram model over tokens, which it may name by their text or by their ids. Throws MismatchError if it knows few.
/// Each copy of the result has a state of its own.
Step ngram_step(std::shared_ptr<const LanguageModel> model, const Vocabulary& vocabulary, int end);

}  // namespace tensorkeep
