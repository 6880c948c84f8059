#pragma once

#include "tensorkeep/core/value.h"

namespace tensorkeep::cli {

/// Prints the "run" of describe(): its trainer, and what the numbers of its saves count.
void print_run_facts(const Value& run);
/// Prints the "save" of describe(): its parts, and its files by kind.
void print_save_tables(const Value& save);

}  // namespace tensorkeep::cli
