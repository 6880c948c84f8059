#pragma once

#include <cstdint>
#include <string_view>

#include "tensorkeep/core/bytes.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

/// Steps through the fields of a protobuf message in memory, and allocates nothing. It is for streams of millions of
/// small messages; `Message` is for all else. Throws DamagedError.
class WireFields {
 public:
  explicit WireFields(std::string_view message) : rest_(message) {}

  /// Moves to the next field. Returns false at the end.
  bool next() {
    if (rest_.empty()) return false;
    const std::uint64_t key = take_varint();
    number_ = key >> 3;
    integer_ = 0;
    bytes_ = {};
    switch (key & 7) {
      case 0: integer_ = take_varint(); break;
      case 1: bytes_ = take(8); break;
      case 2: bytes_ = take(take_varint()); break;
      case 5: bytes_ = take(4); break;
      default: damaged("protobuf field {} has the unknown wire type {}", number_, key & 7);
    }
    return true;
  }

  std::uint64_t number() const { return number_; }
  /// Of a varint field. Zero for others.
  std::int64_t integer() const { return static_cast<std::int64_t>(integer_); }
  /// Of a string, a message or a fixed-width number. Empty for a varint.
  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) damaged("a protobuf field needs {} bytes, but only {} remain", size, rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::uint64_t take_varint() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<std::uint8_t>(rest_.front());
      rest_.remove_prefix(1);
      value |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) return value;
    }
    damaged("a protobuf varint does not end");
  }

  std::string_view rest_;
  std::uint64_t number_ = 0;
  std::uint64_t integer_ = 0;
  std::string_view bytes_;
};

}  // namespace tensorkeep
