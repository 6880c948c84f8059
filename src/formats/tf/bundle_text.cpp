#include "formats/tf/checkpoint.h"
#include "io/cursor.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {

EncodedText encode_text(DType dtype, const std::vector<std::string>& elements) {
  EncodedText out;
  const auto sum = [&](std::string_view bytes) { out.crc = crc(Crc::kCastagnoli, bytes_of(bytes), out.crc); };
  const auto put = [&](std::string_view bytes) {
    out.bytes += bytes;
    sum(bytes);
  };
  const auto put_checksum = [&] {
    std::string stored;
    append(stored, masked(out.crc));
    put(stored);
  };
  for (const std::string& element : elements) {
    // A length is stored as a varint, but summed as a fixed-width number.
    const std::uint64_t length = element.size();
    append_varint(out.bytes, length);
    sum({reinterpret_cast<const char*>(&length), dtype == DType::kString && length <= UINT32_MAX ? 4U : 8U});
    if (dtype != DType::kVariant) continue;
    put(element);
    put_checksum();
  }
  if (dtype == DType::kString) {
    put_checksum();
    std::ranges::for_each(elements, put);
  }
  return out;
}

std::vector<std::string> decode_text(DType dtype, std::uint64_t count, const EncodedText& stored) {
  if (count == 0) return {};
  Cursor in(borrowed_source(bytes_of(stored.bytes)));
  std::vector<std::string> elements;
  std::vector<std::uint64_t> lengths;
  for (std::uint64_t i = 0; i < count; ++i) {
    lengths.push_back(in.varint());
    if (dtype != DType::kVariant) continue;
    elements.emplace_back(in.take(lengths.back()));
    in.skip(4);
  }
  if (dtype == DType::kString) {
    in.skip(4);
    for (const std::uint64_t length : lengths) elements.emplace_back(in.take(length));
  }
  const EncodedText again = encode_text(dtype, elements);
  if (again.crc != stored.crc || again.bytes != stored.bytes) damaged("the data is damaged: it fails its checksum");
  return elements;
}

}  // namespace tensorkeep::tf
