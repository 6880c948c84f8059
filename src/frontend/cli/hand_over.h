#pragma once

#include <exception>

// The native program runs no network. A command that needs one is run again by the same code inside Python, which
// has the runtimes.

namespace tensorkeep::cli {

/// Thrown before the command has done anything.
struct NeedsPython : std::exception {};

/// Becomes tensorkeep-py, which lies beside this program. Returns only if that fails, having said why.
void hand_over_to_python(char** argv);

}  // namespace tensorkeep::cli
