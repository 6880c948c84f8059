#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// The `size` bytes that a raw deflate stream holds.
SourcePtr inflated(SourcePtr compressed, std::uint64_t size);

/// The content of a gzip file, in memory; any other file itself.
SourcePtr gunzipped(SourcePtr file);

bool is_gzipped(const Source& file);
/// Calls `on_block` with the content of a file, gzipped or not.
void read_unzipped(const Source& file, const std::function<void(std::string_view)>& on_block);

}  // namespace tensorkeep
