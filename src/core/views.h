#pragma once

#include <vector>

#include "tensorkeep/core/dtype.h"
#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// Whether a view is one run of its storage, in its own order.
bool is_in_c_order(const Shape& shape, const Shape& strides);

/// The C-order elements of a view into `storage`. `offset` and `strides` count elements; a stride may be 0.
/// Throws DamagedError if the view reaches outside the storage.
SourcePtr strided(const SourcePtr& storage, std::size_t element_size, const Shape& shape, const Shape& strides,
                  std::int64_t offset = 0);

/// The strides of an array that is stored first index fastest.
Shape fortran_strides(const Shape& shape);
/// The C-order elements of such an array.
SourcePtr from_fortran_order(const SourcePtr& storage, std::size_t element_size, const Shape& shape);

/// A box cut from a larger tensor, stored in C order.
struct Piece {
  Shape start;
  Shape shape;
  SourcePtr source;
};

/// The tensor that `pieces` make up. Throws DamagedError unless they cover it exactly once.
SourcePtr assemble(std::vector<Piece> pieces, std::size_t element_size, const Shape& shape);

/// assemble() for pieces that are in order and known to cover it once, as the cells of a grid are.
SourcePtr assemble_grid(std::vector<Piece> cells, std::size_t element_size, const Shape& shape);

/// The elements of a box within a tensor of `whole_shape`.
SourcePtr box_within(const SourcePtr& whole, std::size_t element_size, const Shape& whole_shape, const Shape& start,
                     const Shape& shape);

/// box_within() that takes only every `steps`-th element along each axis. `shape` is the result's.
SourcePtr stepped_box_within(const SourcePtr& whole, std::size_t element_size, const Shape& whole_shape,
                             const Shape& start, const Shape& shape, const Shape& steps);

/// A tensor with `piece` in the place of its own elements there.
SourcePtr overlaid(const SourcePtr& whole, std::size_t element_size, const Shape& shape, const Piece& piece);

using ReadStrings = std::function<std::vector<std::string>()>;

/// assemble() for text: `texts[i]` gives the elements of `pieces[i]`, whose Source is not used.
ReadStrings assemble_strings(std::vector<Piece> pieces, std::vector<ReadStrings> texts, const Shape& shape);

}  // namespace tensorkeep
