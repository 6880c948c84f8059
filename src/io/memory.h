#pragma once

#include <cstdint>
#include <string>

namespace tensorkeep {

/// Bytes that this process can still take without swapping, or being killed for passing a limit of its job or
/// container.
/// `root` is where "/proc" and "/sys" lie.
std::uint64_t available_memory(const std::string& root = "");

/// How many of a training's ranks share this machine's memory, as the launcher says. Where it does not, all are taken
/// to, up to as many as a machine usually has devices.
int ranks_on_this_machine(int world_size);

}  // namespace tensorkeep
