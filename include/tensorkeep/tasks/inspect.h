#pragma once

#include <cstddef>
#include <string>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/file_system.h"
#include "tensorkeep/ops/statistics.h"
#include "tensorkeep/tasks/convert.h"

// Reports, as maps: the command prints them or gives them as JSON, and Python gets them as dicts.
// docs/inspect.md lists their keys.

namespace tensorkeep {

/// Every tensor. A hash or statistics make it read and verify them.
Value list_tensors(const Checkpoint& checkpoint, bool hash, bool statistics, const Observer& observer = {});

Value info(const Checkpoint& checkpoint, const Context& context = {});

/// One tensor, with its first `most` values in C order, or one value of the tree.
Value show(const Checkpoint& checkpoint, const std::string& name, std::size_t most);

/// What a path was taken for, and why: its run, its parts and its files by kind. Where it has one model that is plainly
/// meant, or `edits` names one, info() of that too.
Value describe(const std::string& path, const Edits& edits = {}, const Context& context = {});

/// Reads every file of a save, or of each save in a run. Damage is reported, not thrown.
Value verify(const std::string& path, const Context& context = {});
/// The same, for the files of one part.
Value verify_part(const std::string& path, const std::string& part, const Context& context = {});

/// open_edited() of both. If only one has parts, the other is taken as it is.
std::pair<Checkpoint, Checkpoint> open_to_compare(const std::string& first, const std::string& second,
                                                  const Edits& edits, const Context& context = {});

Value diff(const Checkpoint& first, const Checkpoint& second, Tolerance tolerance = {}, const Observer& observer = {});

}  // namespace tensorkeep
