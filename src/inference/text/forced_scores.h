#pragma once

#include "tensorkeep/inference/networks/network.h"

namespace tensorkeep {

/// Scores texts with a graph that gives the logits of all positions at once: from a source and a target, or for a
/// language model from one sequence.
class ForcedScorer {
 public:
  /// Throws MismatchError if the graph's inputs are not those.
  ForcedScorer(Network& graph, int start);

  bool takes_source() const { return source_ != nullptr; }
  double log_probability(const std::vector<int>& source, const std::vector<int>& target) const;

 private:
  Matrix logits(const std::vector<int>& source, const std::vector<int>& target) const;

  Network& graph_;
  int start_;
  const Port* source_ = nullptr;
  const Port* target_ = nullptr;
  /// tensor2tensor's shift their targets themselves. Others must be given the start, and all tokens but the last.
  bool shifts_targets_ = false;
};

}  // namespace tensorkeep
