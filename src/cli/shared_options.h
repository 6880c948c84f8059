#pragma once

#include "cli/command.h"
#include "tensorkeep/runs/choose.h"

// Groups of options that several commands take, each with the function that reads it.

namespace tensorkeep::cli {

Option json_flag();
Option force_flag();

/// Which files of a folder are its checkpoints.
Options listing_options();
/// listing_options(), and where scores come from and what is best.
Options scoring_options();
/// Where a model runs.
Options runtime_options();
/// runtime_options(), and which weights it gets.
Options network_options();
RunOptions run_options_from(const Arguments& arguments);
Criterion criterion_from(const Arguments& arguments);

}  // namespace tensorkeep::cli
