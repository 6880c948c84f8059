#pragma once

#include <functional>
#include <string>

#include "tensorkeep/facts/listing.h"

namespace tensorkeep {

/// Scores the checkpoint at a path.
using Evaluator = std::function<Metrics(const std::string& path)>;

/// Runs a program, with no shell. `command` is split at spaces, except within quotes. The path takes the place of each
/// "{}", or else is added as the last argument.
///
/// The scores are what it prints: "name=number" or "name: number" pairs, a JSON object, or a last line that is just a
/// number, which is called `default_name`. Throws Error if it fails or prints none.
Evaluator command_evaluator(const std::string& command, const std::string& default_name, const Observer& observer = {});

}  // namespace tensorkeep
