#pragma once

#include <string>
#include <string_view>

namespace tensorkeep::cli {

/// The library names options as the command spells them. This spells them as Python's keywords: "--keep-best 0" becomes
/// "keep_best=0", and "--force" "force=True". Text in double quotes is the user's, and stays as it is.
std::string in_python_terms(std::string_view message);

}  // namespace tensorkeep::cli
