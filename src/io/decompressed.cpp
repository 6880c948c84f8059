#include "io/decompressed.h"

#include <map>
#include <mutex>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

class Decompressed final : public DerivedSource {
 public:
  Decompressed(SourcePtr compressed, std::uint64_t size, StartDecompressor start)
      : DerivedSource(std::move(compressed), size), start_(std::move(start)) {}

  Access access() const override { return Access::kInOrder; }

 private:
  /// Tied tensors may be read side by side, and must not send each other back to the start.
  static constexpr std::size_t kMostPaused = 8;
  /// None is kept after a header alone was read: an archive may have many thousands of members.
  static constexpr std::uint64_t kHeaderSize = 4096;

  void fill(std::uint64_t offset, ByteSpan out) const override {
    std::uint64_t position = 0;
    std::unique_ptr<Decompressor> stream = take_nearest(offset, position);
    const auto pull = [&](ByteSpan block) {
      if (stream->read(block) != block.size()) damaged("the compressed data ends before its {} bytes", size());
    };
    const Buffer skipped(std::min<std::uint64_t>(offset - position, kBlockBytes));
    for_each_block(offset - position, kBlockBytes, [&](std::uint64_t, std::size_t size) { pull(skipped.first(size)); });
    for_each_block(out.size(), kBlockBytes, [&](std::uint64_t at, std::size_t size) { pull(out.subspan(at, size)); });
    position = offset + out.size();
    if (position == size()) return stream->finish();
    if (position <= kHeaderSize) return;
    const std::scoped_lock lock(mutex_);
    paused_.emplace(position, std::move(stream));
    if (paused_.size() > kMostPaused) paused_.erase(paused_.begin());
  }

  /// The stream that has come closest to `offset`, or a new one.
  std::unique_ptr<Decompressor> take_nearest(std::uint64_t offset, std::uint64_t& position) const {
    const std::scoped_lock lock(mutex_);
    const auto after = paused_.upper_bound(offset);
    if (after == paused_.begin()) return start_(inner());
    auto nearest = paused_.extract(std::prev(after));
    position = nearest.key();
    return std::move(nearest.mapped());
  }

  StartDecompressor start_;
  mutable std::mutex mutex_;
  /// By how many bytes each has given.
  mutable std::multimap<std::uint64_t, std::unique_ptr<Decompressor>> paused_;
};

}  // namespace

SourcePtr decompressed(SourcePtr compressed, std::uint64_t size, StartDecompressor start) {
  return std::make_shared<Decompressed>(std::move(compressed), size, std::move(start));
}

}  // namespace tensorkeep
