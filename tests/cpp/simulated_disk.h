#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <random>

#include "io/disk.h"

namespace tensorkeep::testing {

/// A disk in memory that knows what has been flushed. It keeps only what POSIX promises: a file's bytes once the file
/// is flushed, and a name once its folder is.
class SimulatedDisk final : public Disk {
 public:
  /// Asked before each call, with its name and path. Returns an errno to fail with, or 0.
  std::function<int(std::string_view call, const std::string& path)> fault;

  /// Whether a call that fails has been carried out all the same, as when its answer is lost on a network.
  bool faults_take_effect = false;
  /// Whether it stands for a mounted bucket, which takes a file only in order.
  bool is_fuse = false;

  /// What a restart after a power cut would find. With `luck`, each unflushed change of a name may have got through.
  std::shared_ptr<SimulatedDisk> after_crash(std::mt19937* luck = nullptr) const;
  std::vector<std::string> all_files() const;
  /// Counts a file with several names once.
  std::uint64_t bytes_used() const;
  /// For damaging it.
  std::string& content_of(const std::string& path);

  int open(const std::string& path, int flags) override;
  int open_uncached(const std::string& path) override;
  int close(int fd) override;
  std::int64_t pread(int fd, ByteSpan out, std::uint64_t offset) override;
  std::int64_t pwrite(int fd, ByteView bytes, std::uint64_t offset) override;
  int fallocate(int fd, std::uint64_t size) override;
  int fchmod(int fd, mode_t mode) override;
  int fsync(int fd) override;
  int fstat(int fd, struct stat& out) override;
  int stat(const std::string& path, bool follow_links, struct stat& out) override;
  int list(const std::string& folder, std::vector<std::string>& names) override;
  int mkdir(const std::string& path) override;
  int rename(const std::string& from, const std::string& to, bool replace) override;
  int link(const std::string& from, const std::string& to) override;
  int symlink(const std::string& target, const std::string& path) override;
  int readlink(const std::string& path, std::string& target) override;
  int lock(int /*fd*/) override { return 0; }
  bool is_in_user_space(int /*fd*/) override { return is_fuse; }
  int remove(const std::string& path) override;

 private:
  struct Node;
  using NodePtr = std::shared_ptr<Node>;
  struct Node {
    bool is_folder = false;
    std::string bytes;
    std::string flushed_bytes;
    std::map<std::string, NodePtr> names;
    std::map<std::string, NodePtr> flushed_names;
    int version = 0;
    /// Of a symbolic link.
    std::string target;
  };

  static NodePtr survivor(const Node& node, std::mt19937* luck, std::map<const Node*, NodePtr>& copies);
  static int describe(const NodePtr& node, struct stat& out);
  NodePtr find(const std::string& path, bool follow_last = true) const;
  int add_name(const std::string& path, const NodePtr& node);

  /// Asks `fault`, then runs `action` under the lock.
  template <class Action>
  auto call(std::string_view name, const std::string& path, const Action& action) -> decltype(action()) {
    const int error = fault ? fault(name, path) : 0;
    if (error != 0 && !faults_take_effect) return -error;
    const std::scoped_lock lock(mutex_);
    const auto result = action();
    return error != 0 ? -error : result;
  }
  std::pair<NodePtr, std::string> opened(int fd);

  mutable std::mutex mutex_;
  NodePtr root_ = std::make_shared<Node>(Node{.is_folder = true});
  std::map<int, std::pair<NodePtr, std::string>> open_;
  int next_fd_ = 1000;
};

}  // namespace tensorkeep::testing
