#pragma once

#include "frontend/cli/command.h"

// Groups of options that several commands take. tasks/options.h reads them.

namespace tensorkeep::cli {

Option json_flag();
Option force_flag();
Option part_option();
Option role_option();

/// Which files of a folder are its checkpoints.
Options listing_options();
/// listing_options(), and where scores come from and what is best.
Options scoring_options();
/// Which checkpoints to keep.
Options retention_options();
/// Where a model runs.
Options runtime_options();
/// Which weights a model gets, with scoring_options().
Options weights_options();
/// Both of those, and which part of a model is run.
Options network_options();

}  // namespace tensorkeep::cli
