#pragma once

#include <cstdint>
#include <string>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// The `size` bytes that Zstandard's frames hold. Reading the last throws DamagedError if there are more.
SourcePtr from_zstd(SourcePtr frames, std::uint64_t size);

/// All that they hold. Throws Error if that is more than `limit` bytes.
std::string read_all_zstd(const Source& frames, std::uint64_t limit);

}  // namespace tensorkeep
