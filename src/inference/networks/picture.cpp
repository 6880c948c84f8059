#include "inference/networks/picture.h"

#include <zlib.h>

#include <array>
#include <cmath>

#include "io/crc.h"
#include "tensorkeep/inference/networks/network.h"

namespace tensorkeep {
namespace {

std::string big_endian_word(std::size_t number) {
  std::string bytes;
  for (int shift = 24; shift >= 0; shift -= 8) bytes += static_cast<char>(number >> shift);
  return bytes;
}

std::string png_chunk(const std::string& kind, const std::string& content) {
  const std::string checked = kind + content;
  return big_endian_word(content.size()) + checked + big_endian_word(crc(Crc::kZip, bytes_of(checked)));
}

/// Each row is a zero, for "no filter", and then a red, a green and a blue byte for each pixel.
std::string png_of(const std::vector<std::uint8_t>& rows, std::size_t width, std::size_t height) {
  uLongf size = compressBound(rows.size());
  std::string packed(size, '\0');
  if (compress(reinterpret_cast<Bytef*>(packed.data()), &size, rows.data(), rows.size()) != Z_OK)
    throw std::bad_alloc();
  packed.resize(size);
  const std::string bytes_in_colour{8, 2, 0, 0, 0};
  return "\x89PNG\r\n\x1a\n" + png_chunk("IHDR", big_endian_word(width) + big_endian_word(height) + bytes_in_colour) +
         png_chunk("IDAT", packed) + png_chunk("IEND", "");
}

}  // namespace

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
    if (at % width == 0) pixels.push_back(0);
    const float level = 2.999F * sum[at / width * sum.rows / height][at % width * sum.columns / width] / top;
    const auto below = static_cast<std::size_t>(level);
    for (std::size_t channel = 0; channel < 3; ++channel)
      pixels.push_back(static_cast<std::uint8_t>(
          std::lerp(kColours[below][channel], kColours[below + 1][channel], level - static_cast<float>(below))));
  }
  return png_of(pixels, width, height);
}

}  // namespace tensorkeep
