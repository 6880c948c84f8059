#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>

#include <map>
#include <mutex>

#include "core/platform.h"
#include "io/local_disk.h"

namespace tensorkeep::local {
namespace {

using DescriptorPtr = std::shared_ptr<Descriptor>;

/// Keeps the inputs that were opened last open: up to a quarter of the files that the process may have.
class OpenInputs {
 public:
  static OpenInputs& of_process() {
    // Never destroyed: a Source may outlive static objects.
    static auto* const kInputs = new OpenInputs;
    return *kInputs;
  }

  /// Returns what release() takes.
  std::uint64_t keep(DescriptorPtr file) {
    rlimit allowed{};
    getrlimit(RLIMIT_NOFILE, &allowed);
    std::vector<DescriptorPtr> to_close;
    const std::scoped_lock lock(mutex_);
    while (!files_.empty() && files_.size() >= allowed.rlim_cur / 4)
      to_close.push_back(std::move(files_.extract(files_.begin()).mapped()));
    files_.emplace(++last_ticket_, std::move(file));
    return last_ticket_;
  }

  void release(std::uint64_t ticket) {
    Files::node_type to_close;
    const std::scoped_lock lock(mutex_);
    to_close = files_.extract(ticket);
  }

 private:
  using Files = std::map<std::uint64_t, DescriptorPtr>;

  OpenInputs() {
    // A data loader may fork while the saver's thread is in here.
    const auto unlock = [] { of_process().mutex_.unlock(); };
    pthread_atfork([] { of_process().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  Files files_;
  std::uint64_t last_ticket_ = 0;
};

DescriptorPtr open_for_reading(const DiskPtr& disk, const std::string& path, struct stat& status) {
  // O_NONBLOCK, so that a named pipe is refused rather than waited for.
  auto file =
      std::make_shared<Descriptor>(disk, checked(open_when_free(*disk, path, O_RDONLY | O_NONBLOCK), "open", path));
  checked(disk->fstat(file->get(), status), "open", path);
  if (!S_ISREG(status.st_mode)) fail("{}: not a regular file", path);
  return file;
}

class InputFile final : public Source {
 public:
  InputFile(DiskPtr disk, const DescriptorPtr& file, const struct stat& status, std::string path)
      : Source(status.st_size),
        disk_(std::move(disk)),
        status_(status),
        path_(std::move(path)),
        file_(file),
        ticket_(OpenInputs::of_process().keep(file)) {}

  ~InputFile() override { OpenInputs::of_process().release(ticket_); }

  int descriptor() const override {
    const DescriptorPtr file = opened();
    const std::scoped_lock lock(mutex_);
    lent_ = file;
    return file->get();
  }

  void verify() const override {
    struct stat now{};
    checked(disk_->fstat(opened()->get(), now), "read", path_);
    require_unchanged(now);
  }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    const DescriptorPtr file = opened();
    while (!out.empty()) {
      const std::int64_t count = checked(disk_->pread(file->get(), out, offset), "read", path_);
      if (count == 0) changed();
      offset += count;
      out = out.subspan(count);
    }
  }

  DescriptorPtr opened() const {
    const std::scoped_lock lock(mutex_);
    if (DescriptorPtr file = file_.lock()) return file;
    struct stat now{};
    DescriptorPtr file = open_for_reading(disk_, path_, now);
    // FUSE may number a file anew once it has been closed.
    if (!is_same_file(now, status_) && !disk_->is_in_user_space(file->get())) changed();
    require_unchanged(now);
    file_ = file;
    ticket_ = OpenInputs::of_process().keep(file);
    return file;
  }

  void require_unchanged(const struct stat& now) const {
    const timespec then = platform::modification_time(status_);
    const timespec last = platform::modification_time(now);
    if (now.st_size != status_.st_size || last.tv_sec != then.tv_sec || last.tv_nsec != then.tv_nsec) {
      changed();
    }
  }

  [[noreturn]] void changed() const {
    fail("{}: the file changed while it was being read\n  hint: try again once its writer has finished", path_);
  }

  DiskPtr disk_;
  struct stat status_;
  std::string path_;
  mutable std::mutex mutex_;
  mutable std::weak_ptr<Descriptor> file_;
  mutable std::uint64_t ticket_;
  /// Once its number has been given out, the file stays open.
  mutable DescriptorPtr lent_;
};

}  // namespace

SourcePtr open_input(const DiskPtr& disk, const std::string& path) {
  struct stat status{};
  const DescriptorPtr file = open_for_reading(disk, path, status);
  return std::make_shared<InputFile>(disk, file, status, path);
}

}  // namespace tensorkeep::local
