#pragma once

namespace tensorkeep {

/// How many of a training's ranks share this machine's memory, as the launcher says. Where it does not, all are taken
/// to, up to as many as a machine usually has devices.
int ranks_on_this_machine(int world_size);

}  // namespace tensorkeep
