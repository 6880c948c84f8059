#pragma once

#include <cstddef>
#include <string>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/file_system.h"
#include "tensorkeep/ops/statistics.h"

// Reports, as maps: the command prints them or gives them as JSON, and Python gets them as dicts.
// docs/inspect.md lists their keys.

namespace tensorkeep {

/// Every tensor. A hash or statistics make it read and verify them.
Value list_tensors(const Checkpoint& checkpoint, bool hash, bool statistics, const Observer& observer = {});

Value info(const Checkpoint& checkpoint, const Context& context = {});

/// One tensor, with its first `most` values in C order, or one value of the tree.
Value show(const Checkpoint& checkpoint, const std::string& name, std::size_t most);

/// Reads all of a checkpoint, or of each checkpoint in a run. Damage is reported, not thrown.
Value verify(const std::string& path, const Context& context = {});

Value diff(const Checkpoint& first, const Checkpoint& second, Tolerance tolerance = {}, const Observer& observer = {});

}  // namespace tensorkeep
