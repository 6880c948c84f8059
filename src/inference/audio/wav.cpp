#include "inference/audio/wav.h"

#include <algorithm>
#include <cmath>

#include "tensorkeep/core/bytes.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

std::string to_wav(std::span<const float> samples, int rate) {
  float peak = 1;
  for (const float sample : samples) {
    if (!std::isfinite(sample)) fail("the audio holds NaN or infinity");
    peak = std::max(peak, std::abs(sample));
  }
  const auto bytes = static_cast<std::uint32_t>(2 * samples.size());
  std::string wav = "RIFF";
  append(wav, bytes + 36);
  wav += "WAVEfmt ";
  // The chunk's size; PCM and one channel; samples and bytes a second; two bytes a frame and 16 bits a sample.
  for (const int field : {16, 1 | 1 << 16, rate, 2 * rate, 2 | 16 << 16}) append(wav, field);
  wav += "data";
  append(wav, bytes);
  for (const float sample : samples) append(wav, static_cast<std::int16_t>(std::lround(sample / peak * INT16_MAX)));
  return wav;
}

}  // namespace tensorkeep
