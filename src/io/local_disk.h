#pragma once

#include <cerrno>
#include <memory>
#include <string>
#include <system_error>
#include <utility>

#include "io/disk.h"
#include "tensorkeep/core/text.h"

// The pieces of the local FileSystem.

namespace tensorkeep::local {

using DiskPtr = std::shared_ptr<Disk>;

/// Turns a failure of one of Disk's calls into an IoError.
template <class Result>
Result checked(Result result, std::string_view action, const std::string& path) {
  if (result >= 0) return result;
  const auto code = static_cast<int>(-result);
  throw IoError(text("{}: cannot {}: {}", path, action, std::generic_category().message(code)), code);
}

inline bool is_absent(int result) { return result == -ENOENT || result == -ENOTDIR; }

inline bool is_same_file(const struct stat& first, const struct stat& second) {
  return first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

class Descriptor {
 public:
  /// A negative `fd` stands for none.
  Descriptor(DiskPtr disk, int fd) : disk_(std::move(disk)), fd_(fd) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  int get() const { return fd_; }
  /// As Disk::close().
  int close() { return fd_ >= 0 ? disk_->close(std::exchange(fd_, -1)) : 0; }
  void reset(int fd) {
    close();
    fd_ = fd;
  }

 private:
  DiskPtr disk_;
  int fd_;
};

/// Disk::open(). Mountpoint for S3 refuses a file with EPERM while another handle writes it, so that is waited out.
int open_when_free(Disk& disk, const std::string& path, int flags);

void flush_folder(const DiskPtr& disk, const std::string& folder);
/// Durably, with the folders above it.
void make_folder(const DiskPtr& disk, const std::string& folder);
/// Sorted. Empty if the folder does not exist.
std::vector<std::string> names_in(Disk& disk, const std::string& folder);
/// Removes all that can be removed, and then throws for the first that could not.
void remove_tree(Disk& disk, const std::string& path);

/// However many of these there are, only so many are kept open. The others are opened again when they are read.
SourcePtr open_input(const DiskPtr& disk, const std::string& path);

/// Writes beside the destination, and renames. Large files go past the page cache, which is faster when they must be
/// flushed anyway, and spares the cache for the inputs.
class Output final : public OutputFile {
 public:
  Output(const DiskPtr& disk, std::string path);
  ~Output() override;

  void start(std::uint64_t size);

  std::size_t part_size() const override;
  void write(std::uint64_t offset, ByteView part) override;
  bool needs_order() const override { return needs_order_; }
  void flush() override;
  bool commit(bool replace) override;

  const std::string& path() const { return path_; }
  const std::string& temporary() const { return temporary_; }

 private:
  bool has_its_name() const;
  bool copy_into_place(bool replace);

  DiskPtr disk_;
  std::string path_;
  std::string temporary_;
  Descriptor buffered_;
  Descriptor direct_;
  struct stat flushed_{};
  bool needs_order_ = false;
  bool was_renamed_ = false;
};

/// FileSystem::commit_together().
bool swap_in(const DiskPtr& disk, const std::string& folder, const std::vector<const Output*>& files,
             const std::vector<std::string>& obsolete);
/// Whether it is the hidden folder of a swap_in() that is under way, or was cut short.
bool is_swap_name(std::string_view name);
/// Turns the links of such a swap back into files, and removes its folder.
void settle_swap(const DiskPtr& disk, const std::string& swap_folder);

}  // namespace tensorkeep::local
