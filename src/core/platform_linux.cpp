#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "core/platform.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::platform {
namespace {

/// The number after `key` in one of the kernel's text files; with no key, the file's first word.
std::optional<std::int64_t> kernel_figure(const std::string& path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  return file >> word ? parse_int(word) : std::nullopt;
}

/// Where a version of cgroups keeps a group's limit, and what it calls the memory that cannot be given back.
struct CgroupFiles {
  std::string_view mount;
  std::string_view limit;
  std::string_view anonymous;
  std::string_view shared;
};
constexpr CgroupFiles kVersion1{"/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss", "total_shmem"};
constexpr CgroupFiles kVersion2{"/sys/fs/cgroup", "memory.max", "anon", "shmem"};

/// The limit may be on the group, "/slurm/job_1/step_0", or on any above it.
std::int64_t room_in_group(const std::string& root, const CgroupFiles& files, std::filesystem::path group) {
  std::int64_t room = INT64_MAX;
  while (true) {
    const std::filesystem::path folder = text("{}{}{}", root, files.mount, group.string());
    if (const auto limit = kernel_figure(folder / files.limit)) {
      const auto taken = [&](std::string_view key) { return kernel_figure(folder / "memory.stat", key).value_or(0); };
      room = std::min(room, *limit - taken(files.anonymous) - taken(files.shared));
    }
    if (group == group.parent_path()) return room;
    group = group.parent_path();
  }
}

}  // namespace

int flush(int fd) { return fsync(fd); }

int reserve(int fd, std::uint64_t size) { return fallocate(fd, 0, 0, static_cast<off_t>(size)); }

int open_uncached(const char* path) { return open(path, O_WRONLY | O_DIRECT | O_CLOEXEC); }

int rename_exclusively(const char* from, const char* to) {
  return renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE);
}

int create_scratch_file() { return memfd_create("tensorkeep", MFD_CLOEXEC); }

bool is_in_user_space(int fd) {
  // The headers of older kernels do not name it.
  constexpr int kFuseMagic = 0x65735546;
  struct statfs mount{};
  return fstatfs(fd, &mount) == 0 && mount.f_type == kFuseMagic;
}

std::string path_of_descriptor(int fd) { return text("/proc/self/fd/{}", fd); }

timespec modification_time(const struct stat& status) { return status.st_mtim; }

void set_modification_time(struct stat& status, timespec time) { status.st_mtim = time; }

std::uint64_t most_open_files() { return 1 << 20; }

void prefer_huge_pages(void* memory, std::size_t size) { madvise(memory, size, MADV_HUGEPAGE); }

void keep_from_children(void* memory, std::size_t size) { madvise(memory, size, MADV_DONTFORK); }

std::uint64_t available_memory(const std::string& root) {
  std::int64_t bytes = kernel_figure(root + "/proc/meminfo", "MemAvailable:").value_or(INT64_MAX / 1024) * 1024;
  std::ifstream groups(root + "/proc/self/cgroup");
  // "0::/slurm/job_1" or "4:memory:/slurm/job_1".
  for (std::string line; std::getline(groups, line);) {
    const auto fields = split(line, ':');
    if (fields.size() < 3 || !(fields[1].empty() || contains(fields[1], "memory"))) continue;
    const std::string group = line.substr(fields[0].size() + fields[1].size() + 2);
    bytes = std::min(bytes, room_in_group(root, fields[1].empty() ? kVersion2 : kVersion1, group));
  }
  return std::max<std::int64_t>(bytes, 0);
}

MemoryUse memory_use() {
  const auto bytes = [](std::string_view key) {
    return static_cast<std::uint64_t>(kernel_figure("/proc/self/status", key).value_or(0)) * 1024;
  };
  return {bytes("VmRSS:"), bytes("VmHWM:")};
}

std::optional<int> allowed_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? std::optional(CPU_COUNT(&allowed)) : std::nullopt;
}

bool has_arm_crc() {
#if defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
#else
  return false;
#endif
}

std::string program_path() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

std::string invoked_path() {
  return reinterpret_cast<const char*>(getauxval(AT_EXECFN));  // NOLINT(performance-no-int-to-ptr)
}

std::string module_path() {
  Dl_info symbol;
  link_map* module = nullptr;
  dladdr1(reinterpret_cast<void*>(&module_path), &symbol, reinterpret_cast<void**>(&module), RTLD_DL_LINKMAP);
  // The main program has no name there.
  return module && *module->l_name ? module->l_name : program_path();
}

char** environment() { return environ; }

std::vector<std::string> parents_environment() {
  std::vector<std::string> variables;
  std::ifstream file(text("/proc/{}/environ", getppid()));
  for (std::string variable; std::getline(file, variable, '\0');) variables.push_back(variable);
  return variables;
}

std::optional<std::string> process_space() {
  std::string boot;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot)) return std::nullopt;
  std::error_code ignored;
  return boot + std::filesystem::read_symlink("/proc/self/ns/pid", ignored).string();
}

}  // namespace tensorkeep::platform
