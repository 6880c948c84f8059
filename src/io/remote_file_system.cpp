#include <cerrno>

#include "core/limits.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/object_store.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kMebibyte = std::uint64_t{1} << 20;
// S3 takes at most 10,000 parts, each but the last of 5 MiB to 5 GiB.
constexpr std::uint64_t kMostParts = 10'000;
constexpr std::uint64_t kSmallestPart = 8 * kMebibyte;

class RemoteOutput final : public OutputFile {
 public:
  RemoteOutput(std::shared_ptr<ObjectStore> store, std::string url, std::uint64_t size)
      : store_(std::move(store)),
        url_(std::move(url)),
        part_size_(std::max(kSmallestPart, round_up(size / kMostParts + 1, kMebibyte))),
        upload_(size > kMebibyte ? store_->start_upload(url_) : nullptr) {}

  std::size_t part_size() const override { return part_size_; }

  void write(std::uint64_t offset, ByteView part) override {
    if (upload_) {
      upload_->send(offset / part_size_, offset, part);
    } else {
      content_ = chars_of(part);
    }
  }

  void flush() override {}

  bool commit(bool replace) override {
    if (upload_) return upload_->complete(replace);
    if (store_->put(url_, bytes_of(content_), replace)) return true;
    // If the answer to a first try was lost, the name is taken by our own bytes.
    const auto there = store_->stat(url_);
    return there && there->size == content_.size() && read_all(*store_->get(url_, 0, {})) == content_;
  }

 private:
  std::shared_ptr<ObjectStore> store_;
  std::string url_;
  std::size_t part_size_;
  std::unique_ptr<Upload> upload_;
  std::string content_;
};

class RemoteFileSystem final : public FileSystem {
 public:
  explicit RemoteFileSystem(std::shared_ptr<ObjectStore> store) : store_(std::move(store)) {}

  std::optional<FileInfo> stat(const std::string& path) override {
    const auto found = store_->stat(path);
    if (!found) return std::nullopt;
    return FileInfo{found->is_directory, found->is_link, found->size, found->modified, found->identity, found->version};
  }

  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> names = store_->list(folder);
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

  SourcePtr open(const std::string& path) override {
    const auto found = store_->stat(path);
    if (!found) throw IoError(text("{}: cannot open: there is no such object", path), ENOENT);
    if (found->is_directory) fail("{}: not a regular file", path);
    return open_object(store_, path, *found);
  }

  std::string read(const std::string& path) override {
    return with_context(path, [&] { return read_all(*store_->get(path, 0, {}), limits::kHeaderBytes); });
  }

  std::unique_ptr<OutputFile> create(const std::string& path, std::uint64_t size) override {
    return std::make_unique<RemoteOutput>(store_, path, size);
  }

  void remove(const std::string& path) override { store_->remove(path); }
  void flush_removals(const std::string& /*folder*/) override {}
  bool clone(const std::string& from, const std::string& to) override { return store_->copy(from, to); }

 private:
  std::shared_ptr<ObjectStore> store_;
};

}  // namespace

std::shared_ptr<FileSystem> file_system_on(std::shared_ptr<ObjectStore> store) {
  return std::make_shared<RemoteFileSystem>(std::move(store));
}

}  // namespace tensorkeep
