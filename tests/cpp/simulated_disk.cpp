#include "simulated_disk.h"

#include <fcntl.h>

#include <ctime>
#include <deque>
#include <set>

#include "core/platform.h"
#include "io/partial_outputs.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::testing {

SimulatedDisk::NodePtr SimulatedDisk::survivor(const Node& node, std::mt19937* luck,
                                               std::map<const Node*, NodePtr>& copies) {
  if (copies.contains(&node)) return copies[&node];
  auto copy = copies[&node] = std::make_shared<Node>(Node{node.is_folder, node.flushed_bytes, node.flushed_bytes});
  copy->target = node.target;
  auto names = node.flushed_names;
  const auto lucky = [&] { return luck && (*luck)() % 2 == 0; };
  std::erase_if(names, [&](const auto& name) { return !node.names.contains(name.first) && lucky(); });
  for (const auto& [name, child] : node.names) {
    if (lucky()) names[name] = child;
  }
  for (const auto& [name, child] : names) copy->names[name] = survivor(*child, luck, copies);
  copy->flushed_names = copy->names;
  return copy;
}

std::shared_ptr<SimulatedDisk> SimulatedDisk::after_crash(std::mt19937* luck) const {
  const std::scoped_lock lock(mutex_);
  auto disk = std::make_shared<SimulatedDisk>();
  std::map<const Node*, NodePtr> copies;
  disk->root_ = survivor(*root_, luck, copies);
  return disk;
}

std::vector<std::string> SimulatedDisk::all_files() const {
  std::vector<std::string> files;
  const std::function<void(const Node&, const std::string&)> walk = [&](const Node& node, const std::string& path) {
    if (!node.is_folder) files.push_back(path);
    for (const auto& [name, child] : node.names) walk(*child, text("{}/{}", path, name));
  };
  walk(*root_, "");
  return files;
}

std::uint64_t SimulatedDisk::bytes_used() const {
  std::set<NodePtr> files;
  for (const std::string& path : all_files()) files.insert(find(path, false));
  std::uint64_t bytes = 0;
  for (const NodePtr& file : files) bytes += file->bytes.size();
  return bytes;
}

std::string& SimulatedDisk::content_of(const std::string& path) { return find(path)->bytes; }

SimulatedDisk::NodePtr SimulatedDisk::find(const std::string& path, bool follow_last) const {
  std::vector<NodePtr> trail{root_};
  const auto components = split(path, '/');
  std::deque<std::string_view> ahead(components.begin(), components.end());
  while (!ahead.empty()) {
    const std::string name(ahead.front());
    ahead.pop_front();
    if (name == ".." && trail.size() > 1) trail.pop_back();
    if (name.empty() || name == "." || name == "..") continue;
    const auto child = trail.back()->names.find(name);
    if (child == trail.back()->names.end()) return nullptr;
    if (!child->second->target.empty() && (follow_last || !ahead.empty())) {
      const auto way = split(child->second->target, '/');
      ahead.insert(ahead.begin(), way.begin(), way.end());
    } else {
      trail.push_back(child->second);
    }
  }
  return trail.back();
}

std::pair<SimulatedDisk::NodePtr, std::string> SimulatedDisk::opened(int fd) {
  const std::scoped_lock lock(mutex_);
  return open_.at(fd);
}

int SimulatedDisk::describe(const NodePtr& node, struct stat& out) {
  if (!node) return -ENOENT;
  out = {};
  out.st_mode = (node->is_folder ? S_IFDIR : S_IFREG) | 0644;
  if (!node->target.empty()) out.st_mode = S_IFLNK | 0777;
  out.st_size = static_cast<off_t>(node->bytes.size());
  out.st_ino = reinterpret_cast<std::uintptr_t>(node.get());
  static const std::time_t kStart = std::time(nullptr);
  platform::set_modification_time(out, {.tv_sec = kStart + node->version});
  return 0;
}

int SimulatedDisk::open(const std::string& path, int flags) {
  return call("open", path, [&] {
    NodePtr node = find(path);
    const NodePtr parent = find(folder_of(path));
    if (node && (flags & O_EXCL)) return -EEXIST;
    if (!node && (!parent || !(flags & O_CREAT))) return -ENOENT;
    if (!node) node = parent->names[base_name(path)] = std::make_shared<Node>();
    if (flags & O_TRUNC) node->bytes.clear();
    open_[next_fd_] = {node, path};
    return next_fd_++;
  });
}

int SimulatedDisk::close(int fd) {
  const auto file = opened(fd);
  const int result = is_temporary_name(base_name(file.second)) ? call("close", file.second, [] { return 0; }) : 0;
  const std::scoped_lock lock(mutex_);
  open_.erase(fd);
  return result;
}

std::int64_t SimulatedDisk::pread(int fd, ByteSpan out, std::uint64_t offset) {
  const auto file = opened(fd);
  return call("pread", file.second, [&] {
    const std::string& bytes = file.first->bytes;
    return static_cast<std::int64_t>(
        bytes.copy(reinterpret_cast<char*>(out.data()), out.size(), std::min<std::size_t>(offset, bytes.size())));
  });
}

std::int64_t SimulatedDisk::pwrite(int fd, ByteView bytes, std::uint64_t offset) {
  const auto file = opened(fd);
  return call("pwrite", file.second, [&] {
    std::string& content = file.first->bytes;
    if (is_fuse && offset != content.size()) return std::ptrdiff_t{-EIO};
    content.resize(std::max<std::size_t>(content.size(), offset + bytes.size()));
    std::memcpy(&content[offset], bytes.data(), bytes.size());
    ++file.first->version;
    return std::ssize(bytes);
  });
}

int SimulatedDisk::open_uncached(const std::string& path) { return open(path, O_WRONLY); }

int SimulatedDisk::fallocate(int /*fd*/, std::uint64_t /*size*/) { return -EOPNOTSUPP; }

int SimulatedDisk::fchmod(int /*fd*/, mode_t /*mode*/) { return 0; }

int SimulatedDisk::fsync(int fd) {
  const auto file = opened(fd);
  return call("fsync", file.second, [&] {
    file.first->flushed_bytes = file.first->bytes;
    file.first->flushed_names = file.first->names;
    return 0;
  });
}

int SimulatedDisk::fstat(int fd, struct stat& out) {
  const auto file = opened(fd);
  return call("fstat", file.second, [&] { return describe(file.first, out); });
}

int SimulatedDisk::stat(const std::string& path, bool follow_links, struct stat& out) {
  return call("stat", path, [&] { return describe(find(path, follow_links), out); });
}

int SimulatedDisk::list(const std::string& folder, std::vector<std::string>& names) {
  return call("list", folder, [&] {
    const NodePtr node = find(folder);
    if (!node) return -ENOENT;
    for (const auto& child : node->names) names.push_back(child.first);
    return 0;
  });
}

int SimulatedDisk::mkdir(const std::string& path) {
  return call("mkdir", path, [&] { return add_name(path, std::make_shared<Node>(Node{.is_folder = true})); });
}

int SimulatedDisk::add_name(const std::string& path, const NodePtr& node) {
  const NodePtr parent = find(folder_of(path));
  if (!parent || !node) return -ENOENT;
  return parent->names.emplace(base_name(path), node).second ? 0 : -EEXIST;
}

int SimulatedDisk::link(const std::string& from, const std::string& to) {
  return call("link", to, [&] { return add_name(to, find(from)); });
}

int SimulatedDisk::symlink(const std::string& target, const std::string& path) {
  return call("symlink", path, [&] { return add_name(path, std::make_shared<Node>(Node{.target = target})); });
}

int SimulatedDisk::readlink(const std::string& path, std::string& target) {
  return call("readlink", path, [&] {
    const NodePtr node = find(path, false);
    if (!node) return -ENOENT;
    target = node->target;
    return target.empty() ? -EINVAL : 0;
  });
}

int SimulatedDisk::rename(const std::string& from, const std::string& to, bool replace) {
  return call("rename", to, [&] {
    const NodePtr node = find(from, false);
    if (!node || !find(folder_of(to))) return -ENOENT;
    if (!replace && find(to, false)) return -EEXIST;
    find(folder_of(from))->names.erase(base_name(from));
    find(folder_of(to))->names[base_name(to)] = node;
    return 0;
  });
}

int SimulatedDisk::remove(const std::string& path) {
  return call("remove", path, [&] {
    const NodePtr node = find(path, false);
    if (!node) return -ENOENT;
    if (!node->names.empty()) return -ENOTEMPTY;
    find(folder_of(path))->names.erase(base_name(path));
    return 0;
  });
}

}  // namespace tensorkeep::testing
