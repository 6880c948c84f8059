#pragma once

#include <string>

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep {

/// A PNG of the last two dimensions, averaged over the others, such as heads. Larger values are brighter.
std::string attention_picture(const Tensor& attention);

}  // namespace tensorkeep
