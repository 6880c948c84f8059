#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "tensorkeep/core/source.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// The `size` bytes that a raw deflate stream holds.
SourcePtr inflated(SourcePtr compressed, std::uint64_t size);

/// The content of a gzip file, in memory; any other file itself.
SourcePtr gunzipped(SourcePtr file);

/// Calls `on_line` with each line of a text file, gzipped or not, in bounded memory. Lines end with LF, CRLF or CR,
/// and a UTF-8 byte-order mark is dropped. Throws Error for UTF-16.
void for_each_line(FileSystem& fs, const std::string& path, const std::function<void(std::string_view)>& on_line);
std::vector<std::string> read_lines(FileSystem& fs, const std::string& path);

}  // namespace tensorkeep
