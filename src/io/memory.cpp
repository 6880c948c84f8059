#include "io/memory.h"

#include <algorithm>
#include <fstream>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// The number after `key` in one of the kernel's text files; with no key, the file's first word.
std::optional<std::int64_t> kernel_figure(const char* path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  return file >> word ? parse_int(word) : std::nullopt;
}

}  // namespace

std::uint64_t available_memory() {
  std::int64_t bytes = kernel_figure("/proc/meminfo", "MemAvailable:").value_or(INT64_MAX / 1024) * 1024;
  if (const auto limit = kernel_figure("/sys/fs/cgroup/memory.max")) {
    bytes = std::min(bytes, *limit - kernel_figure("/sys/fs/cgroup/memory.stat", "anon").value_or(0));
  }
  if (const auto limit = kernel_figure("/sys/fs/cgroup/memory/memory.limit_in_bytes")) {
    bytes = std::min(bytes, *limit - kernel_figure("/sys/fs/cgroup/memory/memory.stat", "total_rss").value_or(0));
  }
  return std::max<std::int64_t>(bytes, 0);
}

}  // namespace tensorkeep
