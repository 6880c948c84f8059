#pragma once

#include <span>
#include <string>

#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// One item of Generator::classify(), from a row of the model's output, which it overwrites. Hugging Face's `config`
/// says what the numbers mean; if that is null, the output's name does.
Value classification(const std::string& input, std::span<float> scores, std::string_view output, const Value& config);

}  // namespace tensorkeep
