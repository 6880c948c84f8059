#include "tensorkeep/core/bytes.h"

#include <sys/mman.h>

#include <new>

#include "core/platform.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kCacheLine = 64;

/// glibc's aligned allocation does not reuse a freed block for the next of the same size, so a loop of them leaves the
/// heap ever larger. The byte before the result says how far it lies from the start of a plain block.
std::byte* allocate_aligned(std::size_t size) {
  auto* block = static_cast<std::byte*>(::operator new(size + kCacheLine));
  const std::size_t skipped = kCacheLine - reinterpret_cast<std::uintptr_t>(block) % kCacheLine;
  block[skipped - 1] = static_cast<std::byte>(skipped);
  return block + skipped;
}

std::byte* allocate(std::size_t size) {
  if (size < kHugePage) return allocate_aligned(size);
  void* memory = mmap(nullptr, round_up(size, kHugePage), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  platform::prefer_huge_pages(memory, round_up(size, kHugePage));
  return static_cast<std::byte*>(memory);
}

}  // namespace

Buffer::Buffer(std::size_t size) : memory_(allocate(size), Release{size}) {}

void Buffer::Release::operator()(std::byte* memory) const {
  if (size < kHugePage) {
    ::operator delete(memory - std::to_integer<std::size_t>(memory[-1]));
  } else {
    munmap(memory, round_up(size, kHugePage));
  }
}

}  // namespace tensorkeep
