#pragma once

#include <string>
#include <string_view>

// Text that is not UTF-8 is left as it is.

namespace tensorkeep {

/// For all scripts, unlike lower(). Both also compose accents with their letters (NFC).
std::string lower_case(std::string_view utf8);
std::string upper_case(std::string_view utf8);
/// With accents apart from their letters (NFD).
std::string decomposed(std::string_view utf8);

bool is_punctuation(std::string_view character);
/// Whether it is one character, of a script that puts no spaces between words.
bool is_unspaced(std::string_view character);

}  // namespace tensorkeep
