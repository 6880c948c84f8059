#pragma once

#include <cstdint>
#include <string>

#include "io/output.h"
#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/shard.h"

namespace tensorkeep {

/// Where ranks share an output and no size is given. It does not depend on their number, and so neither do the files.
inline constexpr std::uint64_t kSharedFileBytes = 5'000'000'000;

/// Equal for ranks that have made it from the same files by the same edits, wherever each has mounted them.
std::string identify(const Checkpoint& model, FileSystem& fs);

/// write_output() by several processes with the same plan, of files that do not depend on each other. Those that make
/// it visible are written last, once all the others are durable. `content` tells this output from another of the same
/// sizes. If any rank fails, all throw.
void write_shared_output(const OutputPlan& plan, const Overwrite& overwrite, const std::string& content,
                         const Shard& shard, const Context& context);

}  // namespace tensorkeep
