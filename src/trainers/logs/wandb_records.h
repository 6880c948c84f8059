#pragma once

#include <functional>
#include <string_view>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

bool is_wandb_file(const Source& file);

/// Calls `on_record` with each record of a "run-ID.wandb" file, until it returns false. The file may end anywhere, as
/// after a crash or while it is written; the record that is cut is left out. So are records over 16 MB.
/// Throws DamagedError for a bad record with more after it.
void for_each_wandb_record(const Source& file, const std::function<bool(std::string_view)>& on_record);

}  // namespace tensorkeep
