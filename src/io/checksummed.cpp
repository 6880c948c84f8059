#include "io/checksummed.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

// Shorter reads are not recorded: keeping track of them would cost more than reading them again.
constexpr std::size_t kShortestRun = 1024;

}  // namespace

Checksummed::Run Checksummed::read_run(std::uint64_t offset, ByteSpan out) const {
  std::uint32_t sum = 0;
  for_each_block(out.size(), access() == Access::kLargeBlocks ? out.size() : 2 * kBlockBytes,
                 [&](std::uint64_t at, std::size_t size) {
                   inner().read(offset + at, out.subspan(at, size));
                   sum = crc(kind_, out.subspan(at, size), sum);
                 });
  return {out.size(), sum};
}

void Checksummed::fill(std::uint64_t offset, ByteSpan out) const {
  if (out.size() < kShortestRun && offset > 0 && offset + out.size() < size() && access() != Access::kInOrder) {
    inner().read(offset, out);
    return;
  }
  const Run run = read_run(offset, out);
  const std::scoped_lock lock(mutex_);
  record(offset, run);
}

void Checksummed::record(std::uint64_t offset, Run run) const {
  const auto end_of = [](const auto& entry) { return entry->first + entry->second.size; };
  const auto extend = [&](Run& first, const Run& second) {
    first = {first.size + second.size, join_crcs(kind_, first.crc, second.crc, second.size)};
  };
  auto next = runs_.lower_bound(offset);
  const auto previous = next == runs_.begin() ? runs_.end() : std::prev(next);
  if (previous != runs_.end() && end_of(previous) > offset) return;
  // Earlier runs that this one covers give way to it.
  auto beyond = next;
  while (beyond != runs_.end() && end_of(beyond) <= offset + run.size) ++beyond;
  if (beyond != runs_.end() && beyond->first < offset + run.size) return;
  next = runs_.erase(next, beyond);
  if (next != runs_.end() && next->first == offset + run.size) {
    extend(run, next->second);
    runs_.erase(next);
  }
  if (previous != runs_.end() && end_of(previous) == offset) {
    extend(previous->second, run);
  } else {
    runs_.emplace(offset, run);
  }
}

std::uint32_t Checksummed::checksum() const {
  const std::scoped_lock lock(mutex_);
  Buffer scratch;
  while (true) {
    const bool started = !runs_.empty() && runs_.begin()->first == 0;
    const Run done = started ? runs_.begin()->second : Run{0, 0};
    if (done.size == size()) return done.crc;
    const auto next = started ? std::next(runs_.begin()) : runs_.begin();
    const std::uint64_t gap = (next == runs_.end() ? size() : next->first) - done.size;
    if (!scratch.data()) scratch = Buffer(kBlockBytes);
    record(done.size, read_run(done.size, scratch.first(std::min<std::uint64_t>(gap, kBlockBytes))));
  }
}

void Checksummed::verify() const {
  const std::uint32_t found = expected_ ? checksum() : 0;
  inner().verify();
  if (expected_ && found != *expected_) {
    // Forget what was read, in case the fault was on the way from the disk.
    const std::scoped_lock lock(mutex_);
    runs_.clear();
    damaged("the data is damaged: its checksum is {:08x}, but {:08x} was stored", found, *expected_);
  }
}

}  // namespace tensorkeep
