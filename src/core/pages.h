#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// Memory for each size, side by side, so that arrays of any size lie on huge pages: fresh small pages cost more to
/// fault in than to fill. Each takes whole small pages, and gives them back when it goes. Throws std::bad_alloc.
std::vector<std::shared_ptr<std::byte>> allocate_side_by_side(const std::vector<std::size_t>& sizes);

struct PlaceInFile {
  int descriptor = -1;
  std::uint64_t offset = 0;
};

/// Where the bytes lie, if they are a plain stretch of a local file: not compressed, gathered, or under a checksum.
std::optional<PlaceInFile> place_in_file(const Source& source);

/// The file's own pages, copied only where they are written to. Null if the bytes have no place_in_file() at a multiple
/// of `alignment`, or the system will not map it. If the file is later changed in place, so are they.
std::shared_ptr<std::byte> map_privately(const Source& source, std::size_t alignment);

}  // namespace tensorkeep
