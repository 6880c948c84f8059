#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "tensorkeep/core/value.h"

// Where Transformers keeps a tokenizer's ids and its special tokens, and where a model's settings repeat them.

namespace tensorkeep {

/// Gives a JSON file of a folder by its name. Null if there is none.
using ReadJson = std::function<Value(const std::string& name)>;
/// By setting, such as "eos_token_id".
using TokenIds = std::map<std::string, std::int64_t>;

/// From each token of a "tokenizer.json" to its id.
std::map<std::string, Value> ids_of_tokens(const Value& tokenizer);

/// Of the tokens that begin, end and pad a text: those that are others in `trained` than in `base`.
TokenIds ids_of_changed_special_tokens(const ReadJson& trained, const ReadJson& base);

/// A copy of a model's or a generation's settings with these ids. A generation still ends at its old tokens too.
Value with_token_ids(const Value& settings, const TokenIds& ids, bool is_of_generation);

}  // namespace tensorkeep
