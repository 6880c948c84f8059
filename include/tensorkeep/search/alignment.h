#pragma once

#include "tensorkeep/search/scores.h"
#include "tensorkeep/search/vocabulary.h"

namespace tensorkeep {

/// For each token, its first frame and the one after its last.
using Frames = std::vector<std::pair<int, int>>;

/// The likeliest CTC alignment, within a band around a possible one in which token i starts at frame `guide[i]`.
/// Paths that fall `margin` behind are dropped, unless then none is left.
Frames align(const Matrix& scores, const std::vector<int>& tokens, const std::vector<int>& guide, int blank,
             float margin = 20);

/// Gives a hypothesis its words, from the frames of each of its tokens.
void add_words(Hypothesis& hypothesis, const Frames& frames, const Vocabulary& vocabulary);

}  // namespace tensorkeep
