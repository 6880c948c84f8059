#include "io/disk.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdio>

#include "core/platform.h"

namespace tensorkeep {
namespace {

/// macOS refuses to read or write 2 GiB at once.
constexpr std::size_t kLargestTransfer = std::size_t{1} << 30;

template <class Call>
auto retried(const Call& call) {
  while (true) {
    const auto result = call();
    if (result >= 0) return result;
    // The two are one number on Linux.
    if (errno == ENOTSUP) errno = EOPNOTSUPP;
    if (errno != EINTR) return decltype(result){-errno};
  }
}

}  // namespace

int Disk::open(const std::string& path, int flags) {
  return retried([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); });
}

int Disk::open_uncached(const std::string& path) {
  return retried([&] { return platform::open_uncached(path.c_str()); });
}

// The descriptor is gone even after EINTR, so this call is never repeated.
int Disk::close(int fd) { return ::close(fd) == 0 || errno == EINTR ? 0 : -errno; }

std::int64_t Disk::pread(int fd, ByteSpan out, std::uint64_t offset) {
  return retried(
      [&] { return ::pread(fd, out.data(), std::min(out.size(), kLargestTransfer), static_cast<off_t>(offset)); });
}

std::int64_t Disk::pwrite(int fd, ByteView bytes, std::uint64_t offset) {
  return retried(
      [&] { return ::pwrite(fd, bytes.data(), std::min(bytes.size(), kLargestTransfer), static_cast<off_t>(offset)); });
}

int Disk::fallocate(int fd, std::uint64_t size) {
  return retried([&] { return platform::reserve(fd, size); });
}

int Disk::fchmod(int fd, mode_t mode) {
  return retried([&] { return ::fchmod(fd, mode); });
}

int Disk::fsync(int fd) {
  return retried([&] { return platform::flush(fd); });
}

int Disk::fstat(int fd, struct stat& out) {
  return retried([&] { return ::fstat(fd, &out); });
}

int Disk::stat(const std::string& path, bool follow_links, struct stat& out) {
  return retried([&] { return ::fstatat(AT_FDCWD, path.c_str(), &out, follow_links ? 0 : AT_SYMLINK_NOFOLLOW); });
}

int Disk::list(const std::string& folder, std::vector<std::string>& names) {
  const auto close_folder = [](DIR* opened) { closedir(opened); };
  const std::unique_ptr<DIR, decltype(close_folder)> opened(opendir(folder.c_str()));
  if (!opened) return -errno;
  while (true) {
    errno = 0;
    const dirent* entry = readdir(opened.get());
    if (!entry) return -errno;
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
}

int Disk::mkdir(const std::string& path) {
  return retried([&] { return ::mkdir(path.c_str(), 0777); });
}

int Disk::rename(const std::string& from, const std::string& to, bool replace) {
  if (replace) return retried([&] { return std::rename(from.c_str(), to.c_str()); });
  const int renamed = retried([&] { return platform::rename_exclusively(from.c_str(), to.c_str()); });
  if (renamed != -EINVAL && renamed != -ENOSYS && renamed != -EOPNOTSUPP) return renamed;
  // NFS has no such flag, but its hard links are exclusive.
  const int linked = retried([&] { return ::link(from.c_str(), to.c_str()); });
  if (linked == 0) ::unlink(from.c_str());
  if (linked != -EPERM && linked != -EOPNOTSUPP && linked != -ENOSYS) return linked;
  // Some FUSE mounts have neither.
  return ::access(to.c_str(), F_OK) == 0 ? -EEXIST : rename(from, to, true);
}

int Disk::link(const std::string& from, const std::string& to) {
  return retried([&] { return ::linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), AT_SYMLINK_FOLLOW); });
}

int Disk::symlink(const std::string& target, const std::string& path) {
  return retried([&] { return ::symlink(target.c_str(), path.c_str()); });
}

int Disk::readlink(const std::string& path, std::string& target) {
  target.resize(PATH_MAX);
  const auto size = static_cast<int>(retried([&] { return ::readlink(path.c_str(), target.data(), target.size()); }));
  target.resize(std::max(size, 0));
  return size;
}

int Disk::lock(int fd) {
  return retried([&] { return ::flock(fd, LOCK_EX); });
}

bool Disk::is_in_user_space(int fd) { return platform::is_in_user_space(fd); }

int Disk::remove(const std::string& path) {
  return retried([&] { return std::remove(path.c_str()); });
}

}  // namespace tensorkeep
