#include "io/memory.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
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
std::int64_t room_in_group(const std::string& root, const CgroupFiles& files, std::string group) {
  std::int64_t room = INT64_MAX;
  while (true) {
    const std::string folder = text("{}{}{}", root, files.mount, group);
    if (const auto limit = kernel_figure(join_path(folder, files.limit))) {
      const auto taken = [&](std::string_view key) {
        return kernel_figure(join_path(folder, "memory.stat"), key).value_or(0);
      };
      room = std::min(room, *limit - taken(files.anonymous) - taken(files.shared));
    }
    if (group == folder_of(group)) return room;
    group = folder_of(group);
  }
}

}  // namespace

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

int ranks_on_this_machine(int world_size) {
  constexpr int kUsualDevices = 8;
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE"}) {
    const char* stated = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the library never sets a variable.
    // Slurm's is "16(x2),8", with the fullest machines first.
    const auto count = stated ? parse_int(split(split(stated, ',')[0], '(')[0]) : std::nullopt;
    // One task of SLURM's may start all of a machine's ranks, so a 1 says little.
    const bool is_doubtful = count == 1 && std::string_view(name).starts_with("SLURM");
    if (count && !is_doubtful) return static_cast<int>(std::clamp<std::int64_t>(*count, 1, world_size));
  }
  return std::min(world_size, kUsualDevices);
}

}  // namespace tensorkeep
