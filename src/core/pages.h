#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace tensorkeep {

/// Memory for each size, side by side, so that arrays of any size lie on huge pages: fresh small pages cost more to
/// fault in than to fill. Each takes whole small pages, and gives them back when it goes. Throws std::bad_alloc.
std::vector<std::shared_ptr<std::byte>> allocate_side_by_side(const std::vector<std::size_t>& sizes);

}  // namespace tensorkeep
