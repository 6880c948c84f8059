#include "tensorkeep/io/shard.h"

#include <algorithm>
#include <optional>

#include "core/platform.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// The variables in which a launcher has given this process its rank, and the number of ranks.
std::optional<std::pair<const char*, const char*>> launchers_variables() {
  for (const auto& [rank, size] : {std::pair("RANK", "WORLD_SIZE"),
                                   {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                   {"PMI_RANK", "PMI_SIZE"},
                                   {"HOROVOD_RANK", "HOROVOD_SIZE"},
                                   {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}) {
    if (std::getenv(rank) && std::getenv(size)) return std::pair(rank, size);
  }
  return std::nullopt;
}

std::string shard_from_launcher() {
  const auto names = launchers_variables();
  return names ? text("{}/{}", std::getenv(names->first), std::getenv(names->second)) : "0/1";
}

}  // namespace

bool Shard::is_one_of_many() {
  const auto names = launchers_variables();
  if (!names) return false;
  const std::string rank = text("{}={}", names->first, std::getenv(names->first));
  return std::ranges::count(platform::parents_environment(), rank) == 0;
}

Shard Shard::parse(const std::string& spelled) {
  if (spelled.empty()) return {};
  const std::string given = spelled == "auto" ? shard_from_launcher() : spelled;
  const auto parts = split(given, '/');
  const std::int64_t index = parse_int(parts.front()).value_or(-1);
  const std::int64_t count = parse_int(parts.back()).value_or(0);
  if (parts.size() != 2 || index < 0 || index >= count)
    fail("a shard is auto or R/N, with R from 0 to N - 1, not {}", quote(given));
  return {static_cast<std::size_t>(index), static_cast<std::size_t>(count)};
}

}  // namespace tensorkeep
