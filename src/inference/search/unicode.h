#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Text that is not UTF-8 is left as it is.

namespace tensorkeep {

/// For all scripts, unlike lower(). Both also compose accents with their letters (NFC).
std::string lower_case(std::string_view utf8);
std::string upper_case(std::string_view utf8);
/// With accents apart from their letters (NFD).
std::string decomposed(std::string_view utf8);

/// 0 unless it is just one character.
std::int32_t code_point(std::string_view character);
/// Nothing for a number that is no character's.
std::optional<std::string> character_of(std::int64_t code);
/// Without the bytes that are no part of a character.
std::string only_utf8(std::string_view bytes);

bool is_alphanumeric(std::string_view character);
bool is_punctuation(std::string_view character);
/// Whether it is one character, of a script that puts no spaces between words.
bool is_unspaced(std::string_view character);

}  // namespace tensorkeep
