#pragma once

#include <cstdint>

namespace tensorkeep {

/// The bytes that the machine, and the container that we are in, can still give.
std::uint64_t available_memory();

}  // namespace tensorkeep
