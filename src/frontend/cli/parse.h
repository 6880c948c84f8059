#pragma once

#include <span>

#include "frontend/cli/command.h"

namespace tensorkeep::cli {

/// The values that `words` give, by Option::key(). Nothing if they ask for help. Throws Error.
std::optional<std::map<std::string, std::vector<std::string>>> parse_words(const Command& command,
                                                                           std::span<const std::string> words);

/// `kind` is "command" or "option"; `command` is empty or ends in a space.
[[noreturn]] void refuse_unknown(std::string_view kind, std::string_view word, const std::vector<std::string>& known,
                                 std::string_view command);

}  // namespace tensorkeep::cli
