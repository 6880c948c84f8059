#include <fcntl.h>

#include "io/local_disk.h"
#include "io/partial_outputs.h"
#include "io/paths.h"

namespace tensorkeep::local {
namespace {

constexpr std::size_t kPartBytes = std::size_t{4} << 20;
constexpr std::size_t kDirectAlignment = 4096;

}  // namespace

Output::Output(const DiskPtr& disk, std::string path)
    : disk_(disk),
      path_(std::move(path)),
      temporary_(temporary_path_for(path_)),
      buffered_(disk, -1),
      direct_(disk, -1) {}

Output::~Output() {
  // NFS keeps a file that is removed while it is open.
  buffered_.close();
  direct_.close();
  if (!was_renamed_) disk_->remove(temporary_);
}

void Output::start(std::uint64_t size) {
  buffered_.reset(checked(disk_->open(temporary_, O_WRONLY | O_CREAT | O_EXCL), "create", path_));
  // A mounted bucket uploads the file as it comes, and takes it only in order and through one handle.
  needs_order_ = size > kPartBytes && disk_->is_in_user_space(buffered_.get());
  if (size >= kPartBytes && !needs_order_) {
    const int reserved = disk_->fallocate(buffered_.get(), size);
    if (reserved == -ENOSPC || reserved == -EDQUOT || reserved == -EFBIG) checked(reserved, "write", path_);
    direct_.reset(disk_->open_uncached(temporary_));
  }
  // A private file must not become readable by being replaced.
  if (struct stat old{}; disk_->stat(path_, true, old) == 0) disk_->fchmod(buffered_.get(), old.st_mode & 0777);
}

std::size_t Output::part_size() const { return kPartBytes; }

void Output::write(std::uint64_t offset, ByteView part) {
  while (!part.empty()) {
    const std::size_t aligned = part.size() / kDirectAlignment * kDirectAlignment;
    const bool direct = direct_.get() >= 0 && aligned > 0 &&
                        (reinterpret_cast<std::uintptr_t>(part.data()) | offset) % kDirectAlignment == 0;
    std::int64_t count = direct ? disk_->pwrite(direct_.get(), part.first(aligned), offset) : -EINVAL;
    if (count == -EINVAL || count == -EFAULT) count = disk_->pwrite(buffered_.get(), part, offset);
    offset += checked(count, "write", path_);
    part = part.subspan(count);
  }
}

void Output::flush() {
  checked(disk_->fsync(buffered_.get()), "write", path_);
  checked(disk_->fstat(buffered_.get(), flushed_), "write", path_);
  // On NFS and on mounted buckets, it may be here that the upload fails.
  checked(direct_.close(), "write", path_);
  checked(buffered_.close(), "write", path_);
}

bool Output::commit(bool replace) {
  const int renamed = disk_->rename(temporary_, path_, replace);
  was_renamed_ = renamed == 0;
  if (renamed == -ENOSYS || renamed == -EOPNOTSUPP) {
    if (!copy_into_place(replace)) return false;
  } else if (renamed < 0 && !has_its_name()) {
    if (renamed == -EEXIST && !replace) return false;
    checked(renamed, "create", path_);
  }
  flush_folder(disk_, folder_of(path_));
  return true;
}

/// NFS sends a request again if the answer is lost, and then reports the failure of the second.
bool Output::has_its_name() const {
  struct stat named{};
  return disk_->stat(path_, false, named) == 0 && is_same_file(named, flushed_) && named.st_size == flushed_.st_size;
}

/// For mounts that can neither rename nor link. They let nobody read a file until it is closed.
bool Output::copy_into_place(bool replace) {
  const SourcePtr content = open_input(disk_, temporary_);
  const int opened = open_when_free(*disk_, path_, O_WRONLY | O_CREAT | (replace ? O_TRUNC : O_EXCL));
  if (opened == -EEXIST) return false;
  buffered_.reset(checked(opened, "create", path_));
  try {
    for_each_block(content->size(), kPartBytes, [&](std::uint64_t offset, std::size_t size) {
      write(offset, bytes_of(read_range(*content, offset, size)));
    });
    flush();
  } catch (const Error&) {
    buffered_.close();
    disk_->remove(path_);
    throw;
  }
  return true;
}

}  // namespace tensorkeep::local
