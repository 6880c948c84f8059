#include <fcntl.h>

#include <cerrno>
#include <system_error>

#include "io/disk.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kPartBytes = std::size_t{4} << 20;
constexpr std::size_t kDirectAlignment = 4096;

template <class Result>
Result checked(Result result, std::string_view action, const std::string& path) {
  if (result >= 0) return result;
  const auto code = static_cast<int>(-result);
  throw IoError(text("{}: cannot {}: {}", path, action, std::generic_category().message(code)), code);
}

bool is_absent(int result) { return result == -ENOENT || result == -ENOTDIR; }

class Descriptor {
 public:
  Descriptor(std::shared_ptr<Disk> disk, int fd) : disk_(std::move(disk)), fd_(fd) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(-1); }

  void reset(int fd) {
    if (fd_ >= 0) disk_->close(fd_);
    fd_ = fd;
  }
  int get() const { return fd_; }
  Disk& disk() const { return *disk_; }

 private:
  std::shared_ptr<Disk> disk_;
  int fd_;
};

void flush_folder(const std::shared_ptr<Disk>& disk, const std::string& folder) {
  const Descriptor opened(disk, checked(disk->open(folder, O_RDONLY | O_DIRECTORY), "open the folder", folder));
  // EINVAL: this file system has nothing to flush for a folder.
  if (const int result = disk->fsync(opened.get()); result != -EINVAL) checked(result, "flush the folder", folder);
}

class LocalInput final : public Source {
 public:
  LocalInput(std::unique_ptr<Descriptor> file, const struct stat& status, std::string path)
      : Source(status.st_size), file_(std::move(file)), modified_(status.st_mtim), path_(std::move(path)) {}

  int descriptor() const override { return file_->get(); }

  void verify() const override {
    struct stat now{};
    checked(file_->disk().fstat(file_->get(), now), "read", path_);
    if (static_cast<std::uint64_t>(now.st_size) != size() || now.st_mtim.tv_sec != modified_.tv_sec ||
        now.st_mtim.tv_nsec != modified_.tv_nsec) {
      changed();
    }
  }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    while (!out.empty()) {
      const std::int64_t count = checked(file_->disk().pread(file_->get(), out, offset), "read", path_);
      if (count == 0) changed();
      offset += count;
      out = out.subspan(count);
    }
  }

  [[noreturn]] void changed() const {
    fail("{}: the file changed while it was being read\n  hint: try again once its writer has finished", path_);
  }

  std::unique_ptr<Descriptor> file_;
  timespec modified_;
  std::string path_;
};

/// Writes beside the destination, and renames. Large files go past the page cache, which is faster when they must be
/// flushed anyway, and spares the cache for the inputs.
class LocalOutput final : public OutputFile {
 public:
  LocalOutput(const std::shared_ptr<Disk>& disk, std::string path)
      : disk_(disk),
        path_(std::move(path)),
        temporary_(temporary_path_for(path_)),
        buffered_(disk, -1),
        direct_(disk, -1) {}

  ~LocalOutput() override {
    if (!committed_) disk_->remove(temporary_);
  }

  void start(std::uint64_t size) {
    buffered_.reset(checked(disk_->open(temporary_, O_WRONLY | O_CREAT | O_EXCL), "create", path_));
    if (size >= kPartBytes) {
      const int reserved = disk_->fallocate(buffered_.get(), size);
      if (reserved == -ENOSPC || reserved == -EDQUOT || reserved == -EFBIG) checked(reserved, "write", path_);
      direct_.reset(disk_->open(temporary_, O_WRONLY | O_DIRECT));
    }
    // A private file must not become readable by being replaced.
    if (struct stat old{}; disk_->stat(path_, true, old) == 0) disk_->fchmod(buffered_.get(), old.st_mode & 0777);
  }

  std::size_t part_size() const override { return kPartBytes; }

  void write(std::uint64_t offset, ByteView part) override {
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

  void flush() override {
    checked(disk_->fsync(buffered_.get()), "write", path_);
    buffered_.reset(-1);
    direct_.reset(-1);
  }

  bool commit(bool replace) override {
    const int renamed = disk_->rename(temporary_, path_, replace);
    if (renamed == -EEXIST && !replace) return false;
    checked(renamed, "create", path_);
    committed_ = true;
    flush_folder(disk_, folder_of(path_));
    return true;
  }

 private:
  std::shared_ptr<Disk> disk_;
  std::string path_;
  std::string temporary_;
  Descriptor buffered_;
  Descriptor direct_;
  bool committed_ = false;
};

class LocalFileSystem final : public FileSystem {
 public:
  explicit LocalFileSystem(std::shared_ptr<Disk> disk) : disk_(std::move(disk)) {}

  std::optional<FileInfo> stat(const std::string& path) override {
    struct stat status{};
    int result = disk_->stat(path, false, status);
    const bool is_link = result == 0 && S_ISLNK(status.st_mode);
    if (is_link) result = disk_->stat(path, true, status);
    if (is_absent(result)) return std::nullopt;
    checked(result, "look at it", path);
    return FileInfo{
        .is_directory = S_ISDIR(status.st_mode),
        .is_link = is_link,
        .size = static_cast<std::uint64_t>(status.st_size),
        .modified = static_cast<double>(status.st_mtim.tv_sec) + static_cast<double>(status.st_mtim.tv_nsec) / 1e9,
        .identity = std::to_string(status.st_dev) + ":" + std::to_string(status.st_ino)};
  }

  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> names;
    if (const int result = disk_->list(folder, names); !is_absent(result)) checked(result, "list", folder);
    std::ranges::sort(names);
    return names;
  }

  SourcePtr open(const std::string& path) override {
    // O_NONBLOCK, so that a named pipe is refused rather than waited for.
    auto file = std::make_unique<Descriptor>(disk_, checked(disk_->open(path, O_RDONLY | O_NONBLOCK), "open", path));
    struct stat status{};
    checked(disk_->fstat(file->get(), status), "open", path);
    if (!S_ISREG(status.st_mode)) fail("{}: not a regular file", path);
    return std::make_shared<LocalInput>(std::move(file), status, path);
  }

  std::unique_ptr<OutputFile> create(const std::string& path, std::uint64_t size) override {
    if (struct stat old{}; disk_->stat(path, true, old) == 0 && !S_ISREG(old.st_mode)) {
      fail("{}: exists, and is not a regular file", path);
    }
    make_folder(folder_of(path));
    auto output = std::make_unique<LocalOutput>(disk_, path);
    output->start(size);
    return output;
  }

  void remove(const std::string& path) override {
    struct stat status{};
    if (disk_->stat(path, false, status) == 0 && S_ISDIR(status.st_mode)) {
      for (const std::string& name : list(path)) remove(join_path(path, name));
    }
    if (const int result = disk_->remove(path); !is_absent(result)) checked(result, "remove", path);
  }

  void flush_removals(const std::string& folder) override { flush_folder(disk_, folder); }

 private:
  void make_folder(const std::string& folder) {
    if (exists(folder) || folder == folder_of(folder)) return;
    make_folder(folder_of(folder));
    if (const int result = disk_->mkdir(folder); result != -EEXIST) checked(result, "create the folder", folder);
    try {
      flush_folder(disk_, folder_of(folder));
    } catch (const IoError&) {
      // Left in place, the next caller would take it for durable.
      disk_->remove(folder);
      throw;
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
