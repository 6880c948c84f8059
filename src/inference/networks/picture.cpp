#include "inference/networks/picture.h"

#define STB_IMAGE_WRITE_IMPLEMENTATION
#define STB_IMAGE_WRITE_STATIC
#define STBI_WRITE_NO_STDIO
#include <stb/stb_image_write.h>

#include <array>
#include <cmath>

#include "tensorkeep/inference/networks/network.h"

namespace tensorkeep {

std::string attention_picture(const Tensor& attention) {
  constexpr std::size_t kLeastPixels = 400;
  constexpr std::array<std::array<float, 3>, 4> kColours{
      {{20, 12, 60}, {40, 110, 150}, {70, 190, 110}, {250, 235, 60}}};
  const Matrix all = matrix_of(attention);
  Matrix sum(std::max<std::int64_t>(attention.shape.end()[-2], 1), std::max<std::size_t>(all.columns, 1));
  for (std::size_t i = 0; i < all.values.size(); ++i)
    sum.values[i % sum.values.size()] += all.values[i] > 0 ? std::min(all.values[i], 1e9F) : 0;
  const float top = std::max(std::ranges::max(sum.values), 1e-30F);
  const std::size_t height = round_up(kLeastPixels, sum.rows);
  const std::size_t width = round_up(kLeastPixels, sum.columns);
  std::vector<std::uint8_t> pixels;
  for (std::size_t at = 0; at < height * width; ++at) {
    const float level = 2.999F * sum[at / width * sum.rows / height][at % width * sum.columns / width] / top;
    const auto below = static_cast<std::size_t>(level);
    for (std::size_t channel = 0; channel < 3; ++channel)
      pixels.push_back(static_cast<std::uint8_t>(
          std::lerp(kColours[below][channel], kColours[below + 1][channel], level - static_cast<float>(below))));
  }
  std::string png;
  const auto add = [](void* out, void* bytes, int size) {
    static_cast<std::string*>(out)->append(static_cast<char*>(bytes), size);
  };
  stbi_write_png_to_func(add, &png, static_cast<int>(width), static_cast<int>(height), 3, pixels.data(), 0);
  return png;
}

}  // namespace tensorkeep
