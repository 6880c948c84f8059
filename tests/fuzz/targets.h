#pragma once

#include <string_view>

namespace tensorkeep::fuzz {

/// Feeds `data` to one parser, and uses the result as commands would. An Error is a fine outcome, and is caught;
/// any other exception is a finding.
void run(std::string_view target, std::string_view data);

}  // namespace tensorkeep::fuzz
