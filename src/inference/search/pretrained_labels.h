#pragma once

#include <string>
#include <vector>

#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// The labels of a Hugging Face tokenizer, as a map to their ids. `file` is the content of its vocab.json or its
/// tokenizer.json, `added` of its added_tokens.json, and `settings` of its tokenizer_config.json. They are respelled so
/// that a Vocabulary joins them as that tokenizer does.
Value pretrained_labels(const Value& file, const Value& added, const Value& settings);

}  // namespace tensorkeep
