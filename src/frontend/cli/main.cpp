#include "frontend/cli/command.h"

int main(int argc, char** argv) { return tensorkeep::cli::run_command_line(argc, argv); }
