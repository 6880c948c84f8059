#include "io/cursor.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep {

void Cursor::need(std::uint64_t size) const {
  if (size > remaining()) {
    damaged("{} bytes are needed at offset {}, but only {} remain\n  hint: it looks cut short", size, position_,
            remaining());
  }
}

std::string_view Cursor::take(std::uint64_t size) {
  need(size);
  if (size == 0) return {};
  const std::uint64_t start = position_;
  if (const std::byte* memory = source_->resident()) {
    position_ += size;
    return chars_of({memory + start, size});
  }
  const std::uint64_t buffer_end = buffer_start_ + buffer_.size();
  if (start + size > buffer_end) {
    // What is buffered is kept, so that the Source is never asked to go back.
    buffer_.erase(0, std::min<std::uint64_t>(start - buffer_start_, buffer_.size()));
    buffer_start_ = start;
    const std::size_t kept = buffer_.size();
    buffer_.resize(std::min(std::max<std::uint64_t>(size, read_ahead_), remaining()));
    source_->read(start + kept, writable(buffer_).subspan(kept));
  }
  position_ += size;
  return std::string_view(buffer_).substr(start - buffer_start_, size);
}

SourcePtr Cursor::take_lazily(std::uint64_t size) {
  skip(size);
  return slice(source_, position_ - size, size);
}

void Cursor::skip(std::uint64_t size) {
  need(size);
  position_ += size;
}

std::uint64_t Cursor::varint() {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = number<std::uint8_t>();
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  damaged("a varint before offset {} is too long", position_);
}

std::string Cursor::line(std::size_t longest) {
  std::string result;
  for (char c = 0; (c = number<char>()) != '\n'; result += c) {
    if (result.size() == longest) damaged("a line before offset {} is longer than {} bytes", position_, longest);
  }
  return result;
}

void append_varint(std::string& bytes, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  bytes += static_cast<char>(value);
}

}  // namespace tensorkeep
