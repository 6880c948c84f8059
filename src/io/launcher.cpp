#include "io/launcher.h"

#include <algorithm>
#include <cstdlib>

#include "tensorkeep/core/text.h"

namespace tensorkeep {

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
