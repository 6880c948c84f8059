#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// Flax's msgpack.
Format flax_format();

/// The "step" of a TrainState, which is a Python number until it has been through `jit`.
std::optional<std::int64_t> step_of_train_state(const Checkpoint& checkpoint);

}  // namespace tensorkeep
