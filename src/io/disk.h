#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// The system calls behind the local FileSystem: the seam where tests simulate crashes and errors.
/// Each does what its namesake does, but returns minus `errno` on failure.
class Disk {
 public:
  Disk() = default;
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  virtual ~Disk() = default;

  virtual int open(const std::string& path, int flags);
  /// For aligned writes that pass by the cache.
  virtual int open_uncached(const std::string& path);
  virtual int close(int fd);
  virtual std::int64_t pread(int fd, ByteSpan out, std::uint64_t offset);
  virtual std::int64_t pwrite(int fd, ByteView bytes, std::uint64_t offset);
  virtual int fallocate(int fd, std::uint64_t size);
  virtual int fchmod(int fd, mode_t mode);
  virtual int fsync(int fd);
  virtual int fstat(int fd, struct stat& out);
  virtual int stat(const std::string& path, bool follow_links, struct stat& out);
  virtual int list(const std::string& folder, std::vector<std::string>& names);
  virtual int mkdir(const std::string& path);
  /// Without `replace`, fails with EEXIST if `to` exists.
  virtual int rename(const std::string& from, const std::string& to, bool replace);
  /// Follows `from` if it is a symbolic link.
  virtual int link(const std::string& from, const std::string& to);
  virtual int symlink(const std::string& target, const std::string& path);
  virtual int readlink(const std::string& path, std::string& target);
  /// Waits for an exclusive `flock`, which lasts until the file is closed.
  virtual int lock(int fd);
  /// Whether the file lies on a FUSE mount, as a mounted bucket does.
  virtual bool is_in_user_space(int fd);
  /// Of a file or an empty folder.
  virtual int remove(const std::string& path);
};

std::shared_ptr<FileSystem> file_system_on(std::shared_ptr<Disk> disk);

}  // namespace tensorkeep
