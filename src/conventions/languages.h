#pragma once

#include <string>
#include <string_view>

namespace tensorkeep {

/// "de" for "German", "de-DE" or "<|de|>": ISO 639's codes, as Whisper spells them. What is no known name is only
/// put in lower case.
std::string language_code(std::string_view name);

}  // namespace tensorkeep
