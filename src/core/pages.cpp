#include "core/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "core/platform.h"
#include "tensorkeep/core/bytes.h"

namespace tensorkeep {

std::vector<std::shared_ptr<std::byte>> allocate_side_by_side(const std::vector<std::size_t>& sizes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const auto room_for = [&](std::size_t size) { return round_up(std::max<std::size_t>(size, 1), page); };
  std::size_t total = 0;
  for (const std::size_t size : sizes) {
    if (size > SIZE_MAX - page || __builtin_add_overflow(total, room_for(size), &total)) throw std::bad_alloc();
  }
  if (sizes.empty()) return {};
  std::vector<std::shared_ptr<std::byte>> blocks;
  blocks.reserve(sizes.size());
  void* memory = mmap(nullptr, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  platform::prefer_huge_pages(memory, total);
  auto* next = static_cast<std::byte*>(memory);
  for (const std::size_t size : sizes) {
    blocks.emplace_back(next, [room = room_for(size)](std::byte* block) { munmap(block, room); });
    next += room_for(size);
  }
  return blocks;
}

std::shared_ptr<std::byte> map_privately(const Source& source, std::size_t alignment) {
  const std::optional<PlaceInFile> place = place_in_file(source);
  if (!place || place->offset % alignment != 0) return nullptr;
  // The file is as it was when its header was read.
  source.verify();
  const std::size_t skipped = place->offset % static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t length = skipped + source.size();
  const auto start = static_cast<off_t>(place->offset - skipped);
  void* memory = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE, place->descriptor, start);
  if (memory == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(memory) + skipped, [=](std::byte* /*first*/) { munmap(memory, length); }};
}

}  // namespace tensorkeep
