#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace tensorkeep {

static_assert(std::endian::native == std::endian::little, "tensorkeep needs a little-endian machine");

using ByteSpan = std::span<std::byte>;
using ByteView = std::span<const std::byte>;

inline ByteView bytes_of(std::string_view bytes) { return std::as_bytes(std::span(bytes)); }
inline ByteSpan writable(std::string& bytes) { return std::as_writable_bytes(std::span(bytes)); }
inline std::string_view chars_of(ByteView bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

/// Reads and writes little-endian numbers at any alignment.
template <class T>
[[gnu::always_inline]] inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
void append(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

constexpr std::uint64_t round_up(std::uint64_t size, std::uint64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

/// Whether [offset, offset + size) lies within [0, limit), without overflow.
constexpr bool fits(std::uint64_t offset, std::uint64_t size, std::uint64_t limit) {
  return offset <= limit && size <= limit - offset;
}

/// Uninitialised memory, aligned for SIMD. A large one is mapped in huge pages, and so aligned for direct I/O too.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t size);

  std::byte* data() const { return memory_.get(); }
  std::size_t size() const { return memory_ ? memory_.get_deleter().size : 0; }
  ByteSpan first(std::size_t count) const { return {data(), count}; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }

 private:
  struct Release {
    std::size_t size;
    void operator()(std::byte* memory) const;
  };
  std::unique_ptr<std::byte, Release> memory_;
};

}  // namespace tensorkeep
