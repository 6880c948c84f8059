#include "tensorkeep/core/bytes.h"

#include <sys/mman.h>

#include <new>

namespace tensorkeep {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::align_val_t kCacheLine{64};

std::byte* allocate(std::size_t size) {
  if (size < kHugePage) return static_cast<std::byte*>(::operator new(size, kCacheLine));
  void* memory = mmap(nullptr, round_up(size, kHugePage), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  madvise(memory, round_up(size, kHugePage), MADV_HUGEPAGE);
  return static_cast<std::byte*>(memory);
}

}  // namespace

Buffer::Buffer(std::size_t size) : memory_(allocate(size), Release{size}) {}

void Buffer::Release::operator()(std::byte* memory) const {
  if (size < kHugePage) {
    ::operator delete(memory, kCacheLine);
  } else {
    munmap(memory, round_up(size, kHugePage));
  }
}

}  // namespace tensorkeep
