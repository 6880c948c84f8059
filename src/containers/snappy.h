#pragma once

#include <string>
#include <string_view>

namespace tensorkeep {

/// What one raw Snappy block holds, as in the tables of TensorFlow's oldest checkpoints. Throws DamagedError.
std::string from_snappy(std::string_view block);

}  // namespace tensorkeep
