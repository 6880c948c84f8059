#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "tensorkeep/core/dtype.h"
#include "tensorkeep/core/source.h"

// Copying elements that lie apart in a storage. Offsets and strides count elements.

namespace tensorkeep {

/// One dimension of a copy: its length, and its strides in the storage and in the output.
struct Axis {
  std::int64_t size;
  std::int64_t from;
  std::int64_t to;
};

/// Elements of a storage, and where they go.
struct Box {
  std::int64_t offset;
  std::vector<Axis> axes;
  std::byte* out;
};

/// Cuts the C-order elements [first, first + count) of `shape` into the fewest boxes. `skipped` is how many of those
/// elements come before the box.
void for_each_box(const Shape& shape, std::uint64_t first, std::uint64_t count,
                  const std::function<void(const Shape& start, const Shape& size, std::uint64_t skipped)>& action);

/// The box at `start` in a view that has `strides` in its storage, and `dense_strides` in the output.
Box box_of_view(const Shape& start, const Shape& size, const Shape& strides, const Shape& dense_strides,
                std::byte* out);

/// Copies boxes out of a storage in bounded memory. Use from one thread at a time.
class Gatherer {
 public:
  explicit Gatherer(std::size_t element_size) : element_size_(static_cast<std::int64_t>(element_size)) {}

  void gather(const Source& storage, Box box);
  /// Reads only once what lies under several of the boxes, as the rows do under the columns of a matrix.
  void gather_together(const Source& storage, std::vector<Box> boxes);

  /// About how many bytes gather() would read. Each read counts as some thousands more.
  static double cost_of(Box box, std::size_t element_size);

 private:
  void copy(const Source& storage, std::int64_t offset, std::span<Axis> axes, std::byte* out);
  void gather_band(const Source& storage, std::span<Box> boxes, std::int64_t width);

  std::int64_t element_size_;
  Buffer scratch_{kBlockBytes};
};

}  // namespace tensorkeep
