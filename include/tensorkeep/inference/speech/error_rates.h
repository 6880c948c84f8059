#pragma once

#include <string>
#include <vector>

#include "tensorkeep/core/value.h"
#include "tensorkeep/inference/speech/test_set.h"

// An evaluation is kept as the JSON that `transcribe --json` prints, so that parts from several processes merge.

namespace tensorkeep {

/// In lower case, with punctuation turned into spaces, but for an apostrophe inside a word, and with single spaces.
std::string as_compared(std::string_view sentence);

/// as_compared(), with a space between all that count as words.
std::string as_words(std::string_view sentence);

/// Adds the reference to an utterance, with the counts of its words and characters, and of the edits to each.
/// Spaces count as characters, except beside those of a script that writes none; each of those is also a word.
void count_errors(const Value& utterance, const std::string& reference);

/// The utterances, with their totals.
Value with_totals(const Value& utterances, const Shard& shard, double compute_seconds);

/// One evaluation, from those of all shards. Throws MismatchError if one is missing, or is there twice.
Value merge_scores(const std::vector<Value>& parts);

}  // namespace tensorkeep
