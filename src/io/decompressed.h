#pragma once

#include <functional>
#include <memory>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// Gives the content of one compressed stream, front to back.
class Decompressor {
 public:
  Decompressor() = default;
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  virtual ~Decompressor() = default;

  /// Fills `out`, which is at most a block, unless the data ends first. Returns how many bytes it gave.
  virtual std::size_t read(ByteSpan out) = 0;
  /// Called after the last byte that is expected. Throws DamagedError if the stream must end there, and does not.
  virtual void finish() {}
};

using StartDecompressor = std::function<std::unique_ptr<Decompressor>(const Source& compressed)>;

/// The `size` bytes that `compressed` holds. It takes memory only while a read of it is under way.
SourcePtr decompressed(SourcePtr compressed, std::uint64_t size, StartDecompressor start);

}  // namespace tensorkeep
