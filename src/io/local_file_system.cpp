#include <fcntl.h>

#include "core/platform.h"
#include "io/local_disk.h"
#include "io/partial_outputs.h"
#include "io/paths.h"

namespace tensorkeep {
namespace {

class LocalFileSystem final : public FileSystem {
 public:
  explicit LocalFileSystem(std::shared_ptr<Disk> disk) : disk_(std::move(disk)) {}

  std::optional<FileInfo> stat(const std::string& path) override {
    struct stat status{};
    int result = disk_->stat(path, false, status);
    const bool is_link = result == 0 && S_ISLNK(status.st_mode);
    if (is_link) result = disk_->stat(path, true, status);
    if (local::is_absent(result)) return std::nullopt;
    local::checked(result, "look at it", path);
    return FileInfo{.is_directory = S_ISDIR(status.st_mode),
                    .is_link = is_link,
                    .size = static_cast<std::uint64_t>(status.st_size),
                    .modified = static_cast<double>(platform::modification_time(status).tv_sec) +
                                static_cast<double>(platform::modification_time(status).tv_nsec) / 1e9,
                    .identity = std::to_string(status.st_dev) + ":" + std::to_string(status.st_ino)};
  }

  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> names = local::names_in(*disk_, folder);
    // In the middle of a swap, the files that only its other side has are links that lead nowhere.
    if (std::ranges::any_of(names, local::is_swap_name))
      std::erase_if(names, [&](const std::string& name) { return !exists(join_path(folder, name)); });
    return names;
  }

  SourcePtr open(const std::string& path) override { return local::open_input(disk_, path); }

  std::unique_ptr<OutputFile> create(const std::string& path, std::uint64_t size) override {
    if (struct stat old{}; disk_->stat(path, true, old) == 0 && !S_ISREG(old.st_mode)) {
      fail("{}: exists, and is not a regular file", path);
    }
    local::make_folder(disk_, folder_of(path));
    auto output = std::make_unique<local::Output>(disk_, path);
    output->start(size);
    return output;
  }

  void remove(const std::string& path) override { local::remove_tree(*disk_, path); }

  void flush_removals(const std::string& folder) override { local::flush_folder(disk_, folder); }

  bool clone(const std::string& from, const std::string& to) override {
    local::make_folder(disk_, folder_of(to));
    if (disk_->link(from, to) < 0) {
      // NFS may report a failure for a link that it made.
      const auto made = stat(to);
      if (!made || made->identity != stat(from).value_or(FileInfo()).identity) return false;
    }
    // The count of its names lies with the file.
    const local::Descriptor file(disk_, local::checked(disk_->open(to, O_RDONLY), "open", to));
    local::checked(disk_->fsync(file.get()), "write", to);
    local::flush_folder(disk_, folder_of(to));
    return true;
  }

  bool commit_together(const std::string& folder, const std::vector<OutputFile*>& files,
                       const std::vector<std::string>& obsolete) override {
    std::vector<const local::Output*> outputs;
    for (const OutputFile* file : files) {
      outputs.push_back(dynamic_cast<const local::Output*>(file));
      if (!outputs.back()) return false;
    }
    return local::swap_in(disk_, folder, outputs, obsolete);
  }

  void clear_partial_outputs(const std::string& folder) override {
    unless_refused([&] {
      for (const std::string& name : abandoned_partials(*this, folder, local::names_in(*disk_, folder)))
        unless_refused([&] { clear_partial(join_path(folder, name)); });
    });
  }

 private:
  template <class Action>
  static void unless_refused(const Action& action) {
    try {
      action();
    } catch (const IoError&) {  // NOLINT(bugprone-empty-catch): it may be another user's, and litter stops no write.
    }
  }

  void clear_partial(const std::string& path) {
    if (local::is_swap_name(base_name(path)) && is_directory(path)) {
      local::settle_swap(disk_, path);
    } else {
      remove(path);
    }
  }

  std::shared_ptr<Disk> disk_;
};

}  // namespace

std::shared_ptr<FileSystem> file_system_on(std::shared_ptr<Disk> disk) {
  return std::make_shared<LocalFileSystem>(std::move(disk));
}

std::shared_ptr<FileSystem> local_file_system() { return file_system_on(std::make_shared<Disk>()); }

}  // namespace tensorkeep
