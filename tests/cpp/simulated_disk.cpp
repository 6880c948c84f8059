#include "simulated_disk.h"

#include <fcntl.h>

#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::testing {

SimulatedDisk::NodePtr SimulatedDisk::survivor(const Node& node, std::mt19937* luck) {
  auto copy = std::make_shared<Node>(Node{node.is_folder, node.flushed_bytes, node.flushed_bytes});
  auto names = node.flushed_names;
  const auto lucky = [&] { return luck && (*luck)() % 2 == 0; };
  std::erase_if(names, [&](const auto& name) { return !node.names.contains(name.first) && lucky(); });
  for (const auto& [name, child] : node.names) {
    if (lucky()) names[name] = child;
  }
  for (const auto& [name, child] : names) copy->names[name] = survivor(*child, luck);
  copy->flushed_names = copy->names;
  return copy;
}

std::shared_ptr<SimulatedDisk> SimulatedDisk::after_crash(std::mt19937* luck) const {
  const std::scoped_lock lock(mutex_);
  auto disk = std::make_shared<SimulatedDisk>();
  disk->root_ = survivor(*root_, luck);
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

std::string& SimulatedDisk::content_of(const std::string& path) { return find(path)->bytes; }

SimulatedDisk::NodePtr SimulatedDisk::find(const std::string& path) const {
  NodePtr node = root_;
  for (const std::string_view part : split(path, '/')) {
    if (part.empty() || part == ".") continue;
    const auto child = node->names.find(std::string(part));
    if (child == node->names.end()) return nullptr;
    node = child->second;
  }
  return node;
}

std::pair<SimulatedDisk::NodePtr, std::string> SimulatedDisk::opened(int fd) {
  const std::scoped_lock lock(mutex_);
  return open_.at(fd);
}

int SimulatedDisk::describe(const NodePtr& node, struct stat& out) {
  if (!node) return -ENOENT;
  out = {};
  out.st_mode = (node->is_folder ? S_IFDIR : S_IFREG) | 0644;
  out.st_size = static_cast<off_t>(node->bytes.size());
  out.st_ino = reinterpret_cast<std::uintptr_t>(node.get());
  out.st_mtim.tv_sec = node->version;
  return 0;
}

int SimulatedDisk::open(const std::string& path, int flags) {
  return call("open", path, [&] {
    NodePtr node = find(path);
    const NodePtr parent = find(folder_of(path));
    if (node && (flags & O_EXCL)) return -EEXIST;
    if (!node && (!parent || !(flags & O_CREAT))) return -ENOENT;
    if (!node) node = parent->names[base_name(path)] = std::make_shared<Node>();
    open_[next_fd_] = {node, path};
    return next_fd_++;
  });
}

void SimulatedDisk::close(int fd) {
  const std::scoped_lock lock(mutex_);
  open_.erase(fd);
}

std::int64_t SimulatedDisk::pread(int fd, ByteSpan out, std::uint64_t offset) {
  const auto file = opened(fd);
  return call("pread", file.second, [&] {
    const std::string& bytes = file.first->bytes;
    return static_cast<std::int64_t>(
        bytes.copy(reinterpret_cast<char*>(out.data()), out.size(), std::min(offset, bytes.size())));
  });
}

std::int64_t SimulatedDisk::pwrite(int fd, ByteView bytes, std::uint64_t offset) {
  const auto file = opened(fd);
  return call("pwrite", file.second, [&] {
    std::string& content = file.first->bytes;
    content.resize(std::max(content.size(), offset + bytes.size()));
    std::memcpy(&content[offset], bytes.data(), bytes.size());
    ++file.first->version;
    return std::ssize(bytes);
  });
}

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

int SimulatedDisk::stat(const std::string& path, bool /*follow_links*/, struct stat& out) {
  return call("stat", path, [&] { return describe(find(path), out); });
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
  return call("mkdir", path, [&] {
    const NodePtr parent = find(folder_of(path));
    if (!parent) return -ENOENT;
    return parent->names.emplace(base_name(path), std::make_shared<Node>(Node{.is_folder = true})).second ? 0 : -EEXIST;
  });
}

int SimulatedDisk::rename(const std::string& from, const std::string& to, bool replace) {
  return call("rename", to, [&] {
    const NodePtr node = find(from);
    if (!node) return -ENOENT;
    if (!replace && find(to)) return -EEXIST;
    find(folder_of(from))->names.erase(base_name(from));
    find(folder_of(to))->names[base_name(to)] = node;
    return 0;
  });
}

int SimulatedDisk::remove(const std::string& path) {
  return call("remove", path, [&] {
    const NodePtr node = find(path);
    if (!node) return -ENOENT;
    if (!node->names.empty()) return -ENOTEMPTY;
    find(folder_of(path))->names.erase(base_name(path));
    return 0;
  });
}

}  // namespace tensorkeep::testing
