#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// Calls `on_line` with each line of a text file, gzipped or not, in bounded memory. Lines end with LF, CRLF or CR,
/// and a UTF-8 byte-order mark is dropped. Throws Error for UTF-16.
void for_each_line(FileSystem& fs, const std::string& path, const std::function<void(std::string_view)>& on_line);
std::vector<std::string> read_lines(FileSystem& fs, const std::string& path);

/// Throws Error, naming the cause, if a text starts with the mark of UTF-16.
void refuse_utf16(std::string_view start);

}  // namespace tensorkeep
