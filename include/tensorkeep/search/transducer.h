#pragma once

#include "tensorkeep/search/scores.h"
#include "tensorkeep/search/vocabulary.h"

namespace tensorkeep {

/// A transducer's decoder and joiner, over one recording's frames. It numbers its decoder's states, and 0 is the first.
class Transducer {
 public:
  Transducer() = default;
  Transducer(const Transducer&) = delete;
  Transducer& operator=(const Transducer&) = delete;
  virtual ~Transducer() = default;

  virtual std::size_t frames() const = 0;
  /// It need compute nothing yet. Histories that the decoder cannot tell apart should get one number.
  virtual int after(int state, int token) = 0;
  /// For each state in turn, a row of logits for each of `count` frames. Those of durations follow those of tokens.
  virtual Matrix join(std::span<const int> states, std::size_t first_frame, std::size_t count) = 0;
};

struct TransducerOptions {
  /// 1 is greedy search.
  std::size_t beam = 1;
  /// After so many, the search moves on. With 1, it is icefall's "modified" beam search.
  int tokens_per_frame = 1;
  /// A token that counts as the blank.
  std::optional<int> ignored;
  /// For a token-and-duration transducer: how many frames each of its last classes moves on.
  std::vector<int> durations;
  /// The best is chosen by its log-probability over its length plus this.
  std::size_t start_length = 1;
};

/// The vocabulary is fitted to the tokens. A hypothesis's score is the sum over those of its alignments that were
/// found.
Hypothesis transducer_search(Transducer& model, const Vocabulary& vocabulary, const TransducerOptions& options = {});

}  // namespace tensorkeep
