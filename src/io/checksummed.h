#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "io/crc.h"
#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// Passes bytes through, and takes their CRC on the way, in whatever order and on whatever threads they are read.
/// Readers use it to check a stored CRC, and writers to learn the one to store, both without a second pass.
class Checksummed final : public DerivedSource {
 public:
  Checksummed(const SourcePtr& inner, Crc kind, std::optional<std::uint32_t> expected = std::nullopt)
      : DerivedSource(inner, inner->size()), kind_(kind), expected_(expected) {}

  /// The CRC of all the bytes. Reads those that nobody has read yet.
  std::uint32_t checksum() const;

  void verify() const override;

 private:
  struct Run {
    std::uint64_t size;
    std::uint32_t crc;
  };

  void fill(std::uint64_t offset, ByteSpan out) const override;
  Run read_run(std::uint64_t offset, ByteSpan out) const;
  /// Requires the lock.
  void record(std::uint64_t offset, Run run) const;

  Crc kind_;
  std::optional<std::uint32_t> expected_;
  mutable std::mutex mutex_;
  /// What has been read, by offset. Neighbours are merged.
  mutable std::map<std::uint64_t, Run> runs_;
};

using ChecksummedPtr = std::shared_ptr<const Checksummed>;

inline ChecksummedPtr checksummed(const SourcePtr& inner, Crc kind,
                                  std::optional<std::uint32_t> expected = std::nullopt) {
  return std::make_shared<Checksummed>(inner, kind, expected);
}

}  // namespace tensorkeep
