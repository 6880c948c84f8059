#pragma once

#include "tensorkeep/search/scores.h"
#include "tensorkeep/search/word_scorer.h"

// Scores are log-probabilities, a row a frame. The vocabulary is fitted to them.

namespace tensorkeep {

/// The likeliest label of each frame. The score is that one path's.
Hypothesis ctc_greedy(const Matrix& scores, const Vocabulary& vocabulary);

struct CtcOptions {
  std::size_t beam = 50;
  std::size_t n_best = 1;
  /// A prefix this far behind the best is dropped, even if the beam has room.
  float threshold = 25;
  /// Optional.
  const WordScorer* words = nullptr;
};

/// A prefix's score is the sum over its alignments, plus its words'. The results have different texts.
Hypotheses ctc_beam_search(const Matrix& scores, const Vocabulary& vocabulary, const CtcOptions& options = {});

}  // namespace tensorkeep
