#pragma once

#include <span>
#include <string>

namespace tensorkeep {

/// A 16-bit mono WAV file. Samples beyond -1 or 1 make all quieter, and never wrap. Throws Error for NaN.
std::string to_wav(std::span<const float> samples, int rate);

}  // namespace tensorkeep
