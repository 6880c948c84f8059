#pragma once

#include "frontend/cli/command.h"

namespace tensorkeep::cli {

std::string general_help();
std::string help_for(const Command& command);

}  // namespace tensorkeep::cli
