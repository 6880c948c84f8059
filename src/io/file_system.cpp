#include "tensorkeep/io/file_system.h"

#include <cerrno>

#include "core/limits.h"
#include "tensorkeep/core/error.h"

namespace tensorkeep {

bool FileSystem::is_file(const std::string& path) {
  const auto found = stat(path);
  return found && !found->is_directory;
}

bool FileSystem::is_directory(const std::string& path) {
  const auto found = stat(path);
  return found && found->is_directory;
}

std::string FileSystem::read(const std::string& path) {
  constexpr int kMostTries = 5;
  for (int tries = 1;; ++tries) {
    try {
      return with_context(path, [&] { return read_all(*open(path), limits::kHeaderBytes); });
    } catch (const IoError& error) {
      // On NFS, another machine has replaced or removed the file since we opened it.
      if (error.code() != ESTALE || tries == kMostTries) throw;
    }
  }
}

std::optional<std::string> FileSystem::read_if_present(const std::string& path) {
  try {
    return read(path);
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
    return std::nullopt;
  }
}

bool FileSystem::write(const std::string& path, std::string_view content, bool replace) {
  const auto file = create(path, content.size());
  for_each_block(content.size(), file->part_size(),
                 [&](std::uint64_t at, std::size_t size) { file->write(at, bytes_of(content.substr(at, size))); });
  file->flush();
  return file->commit(replace);
}

}  // namespace tensorkeep
