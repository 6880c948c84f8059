#include "io/local_disk.h"

#include <fcntl.h>

#include <chrono>
#include <thread>

#include "io/paths.h"

namespace tensorkeep::local {

int open_when_free(Disk& disk, const std::string& path, int flags) {
  constexpr std::chrono::milliseconds kLongestWait(4000);
  for (std::chrono::milliseconds wait(1);; wait *= 2) {
    const int opened = disk.open(path, flags);
    if (opened != -EPERM || wait > kLongestWait) return opened;
    std::this_thread::sleep_for(wait);
  }
}

void flush_folder(const DiskPtr& disk, const std::string& folder) {
  const Descriptor opened(disk, checked(disk->open(folder, O_RDONLY | O_DIRECTORY), "open the folder", folder));
  const int result = disk->fsync(opened.get());
  const bool has_nothing_to_flush = result == -EINVAL || result == -ENOSYS || result == -EOPNOTSUPP;
  if (!has_nothing_to_flush) checked(result, "flush the folder", folder);
}

void make_folder(const DiskPtr& disk, const std::string& folder) {
  struct stat status{};
  const int found = disk->stat(folder, true, status);
  if (found == 0 || folder == folder_of(folder)) return;
  if (!is_absent(found)) checked(found, "look at it", folder);
  make_folder(disk, folder_of(folder));
  try {
    if (const int result = disk->mkdir(folder); result != -EEXIST) checked(result, "create the folder", folder);
    flush_folder(disk, folder_of(folder));
  } catch (const IoError&) {
    // Left in place, the next caller would take it for durable.
    if (disk->stat(folder, false, status) == 0 && S_ISDIR(status.st_mode)) disk->remove(folder);
    throw;
  }
}

std::vector<std::string> names_in(Disk& disk, const std::string& folder) {
  std::vector<std::string> names;
  int result = disk.list(folder, names);
  // On NFS, another machine has removed or replaced the folder since we opened it.
  if (result == -ESTALE) {
    names.clear();
    result = disk.list(folder, names);
  }
  if (!is_absent(result)) checked(result, "list", folder);
  std::ranges::sort(names);
  return names;
}

void remove_tree(Disk& disk, const std::string& path) {
  struct stat status{};
  std::exception_ptr first_failure;
  if (disk.stat(path, false, status) == 0 && S_ISDIR(status.st_mode)) {
    for (const std::string& name : names_in(disk, path)) {
      try {
        remove_tree(disk, join_path(path, name));
      } catch (const IoError&) {
        if (!first_failure) first_failure = std::current_exception();
      }
    }
  }
  if (first_failure) std::rethrow_exception(first_failure);
  if (const int result = disk.remove(path); !is_absent(result)) checked(result, "remove", path);
}

}  // namespace tensorkeep::local
