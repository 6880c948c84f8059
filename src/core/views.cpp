#include "core/views.h"

#include <numeric>

#include "core/gather.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A tensor whose elements are gathered box by box.
class BoxSource : public ElementSource {
 public:
  BoxSource(std::vector<SourcePtr> inputs, std::size_t element_size, const Shape& shape)
      : ElementSource(std::move(inputs), element_count(shape), element_size),
        shape_(shape),
        strides_(contiguous_strides(shape)) {}

 protected:
  const Shape& strides() const { return strides_; }

 private:
  /// Writes the box at `start`, whose first element goes to `out`, with this tensor's own strides.
  virtual void gather_box(const Shape& start, const Shape& size, Gatherer& gatherer, std::byte* out) const = 0;

  void compute(std::uint64_t first, std::size_t count, std::byte* out) const final {
    Gatherer gatherer(element_size());
    for_each_box(shape_, first, count, [&](const Shape& start, const Shape& size, std::uint64_t skipped) {
      gather_box(start, size, gatherer, out + skipped * element_size());
    });
  }

  Shape shape_;
  Shape strides_;
};

class Strided final : public BoxSource {
 public:
  Strided(const SourcePtr& storage, std::size_t element_size, const Shape& shape, Shape stored_strides)
      : BoxSource({storage}, element_size, shape), stored_strides_(std::move(stored_strides)) {}

  Access access() const override { return Access::kLargeBlocks; }

 private:
  void gather_box(const Shape& start, const Shape& size, Gatherer& gatherer, std::byte* out) const override {
    gatherer.gather(*inputs()[0], box_of_view(start, size, stored_strides_, strides(), out));
  }

  Shape stored_strides_;
};

std::vector<SourcePtr> sources_of(const std::vector<Piece>& pieces) {
  std::vector<SourcePtr> sources;
  sources.reserve(pieces.size());
  for (const Piece& piece : pieces) sources.push_back(piece.source);
  return sources;
}

bool overlaps(const Piece& piece, const Shape& start, const Shape& size) {
  for (std::size_t i = 0; i < start.size(); ++i) {
    if (piece.start[i] >= start[i] + size[i] || start[i] >= piece.start[i] + piece.shape[i]) return false;
  }
  return true;
}

class Assembled final : public BoxSource {
 public:
  Assembled(std::vector<Piece> pieces, std::size_t element_size, const Shape& shape)
      : BoxSource(sources_of(pieces), element_size, shape), pieces_(std::move(pieces)) {}

 private:
  void gather_box(const Shape& start, const Shape& size, Gatherer& gatherer, std::byte* out) const override {
    for (const Piece& piece : pieces_) {
      if (!overlaps(piece, start, size)) continue;
      const Shape piece_strides = contiguous_strides(piece.shape);
      std::vector<Axis> axes;
      std::int64_t from = 0;
      std::int64_t to = 0;
      for (std::size_t i = 0; i < size.size(); ++i) {
        const std::int64_t low = std::max(start[i], piece.start[i]);
        const std::int64_t high = std::min(start[i] + size[i], piece.start[i] + piece.shape[i]);
        axes.push_back({high - low, piece_strides[i], strides()[i]});
        from += (low - piece.start[i]) * piece_strides[i];
        to += (low - start[i]) * strides()[i];
      }
      gatherer.gather(*piece.source, {from, std::move(axes), out + to * element_size()});
    }
  }

  std::vector<Piece> pieces_;
};

void check_piece(const Piece& piece, std::size_t element_size, const Shape& shape) {
  bool inside = piece.start.size() == shape.size() && piece.shape.size() == shape.size();
  for (std::size_t i = 0; inside && i < shape.size(); ++i) inside = fits(piece.start[i], piece.shape[i], shape[i]);
  if (!inside || piece.source->size() != element_count(piece.shape) * element_size) {
    damaged("a piece of shape {} at {} ({} bytes) does not fit a tensor of shape {}", to_string(piece.shape),
            to_string(piece.start), piece.source->size(), to_string(shape));
  }
}

}  // namespace

bool is_in_c_order(const Shape& shape, const Shape& strides) {
  const Shape dense = contiguous_strides(shape);
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] != 1 && strides[i] != dense[i]) return false;
  }
  return true;
}

SourcePtr strided(const SourcePtr& storage, std::size_t element_size, const Shape& shape, const Shape& strides,
                  std::int64_t offset) {
  if (strides.size() != shape.size()) damaged("shape {} has strides {}", to_string(shape), to_string(strides));
  if (element_count(shape) == 0) return slice(storage, 0, 0);
  bool inside = offset >= 0;
  std::uint64_t span = 1;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    std::uint64_t reach = 0;
    inside = inside && !__builtin_mul_overflow(shape[i] - 1, strides[i], &reach) &&
             !__builtin_add_overflow(span, reach, &span);
  }
  if (!inside || !fits(offset, span, storage->size() / element_size)) {
    damaged("a view of shape {} with strides {} at element {} reaches outside its storage of {} elements",
            to_string(shape), to_string(strides), offset, storage->size() / element_size);
  }
  SourcePtr spanned = slice(storage, offset * element_size, span * element_size);
  if (is_in_c_order(shape, strides)) return spanned;
  if (storage->access() != Access::kInOrder) return std::make_shared<Strided>(spanned, element_size, shape, strides);
  const auto reorder = [=] {
    return read_all(Strided(memory_source(read_all(*spanned)), element_size, shape, strides));
  };
  return decoded_source(element_count(shape) * element_size, reorder, spanned);
}

Shape fortran_strides(const Shape& shape) {
  element_count(shape);
  Shape strides = contiguous_strides(Shape(shape.rbegin(), shape.rend()));
  std::ranges::reverse(strides);
  return strides;
}

SourcePtr from_fortran_order(const SourcePtr& storage, std::size_t element_size, const Shape& shape) {
  return strided(storage, element_size, shape, fortran_strides(shape));
}

SourcePtr box_within(const SourcePtr& whole, std::size_t element_size, const Shape& whole_shape, const Shape& start,
                     const Shape& shape) {
  return stepped_box_within(whole, element_size, whole_shape, start, shape, Shape(whole_shape.size(), 1));
}

SourcePtr stepped_box_within(const SourcePtr& whole, std::size_t element_size, const Shape& whole_shape,
                             const Shape& start, const Shape& shape, const Shape& steps) {
  Shape strides = contiguous_strides(whole_shape);
  if (start.size() != strides.size() || steps.size() != strides.size())
    fail("a piece at {} is not one of a tensor of shape {}", to_string(start), to_string(whole_shape));
  const std::int64_t offset = std::inner_product(start.begin(), start.end(), strides.begin(), std::int64_t{0});
  // A step past the axis's end is never taken, and must not overflow.
  for (std::size_t i = 0; i < strides.size(); ++i) strides[i] *= std::min(steps[i], whole_shape[i]);
  return strided(whole, element_size, shape, strides, offset);
}

SourcePtr overlaid(const SourcePtr& whole, std::size_t element_size, const Shape& shape, const Piece& piece) {
  check_piece(piece, element_size, shape);
  std::vector<Piece> pieces{piece};
  // Axis by axis, what lies before and after the piece is cut from what is left around it.
  Piece around{Shape(shape.size()), shape};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t end = piece.start[axis] + piece.shape[axis];
    for (const auto& [from, to] : {std::pair(std::int64_t{0}, piece.start[axis]), std::pair(end, shape[axis])}) {
      Piece side = around;
      side.start[axis] = from;
      side.shape[axis] = to - from;
      side.source = box_within(whole, element_size, shape, side.start, side.shape);
      pieces.push_back(std::move(side));
    }
    around.start[axis] = piece.start[axis];
    around.shape[axis] = piece.shape[axis];
  }
  return assemble(std::move(pieces), element_size, shape);
}

SourcePtr assemble(std::vector<Piece> pieces, std::size_t element_size, const Shape& shape) {
  const std::uint64_t needed = element_count(shape);
  for (const Piece& piece : pieces) check_piece(piece, element_size, shape);
  std::erase_if(pieces, [](const Piece& piece) { return piece.source->size() == 0; });
  std::ranges::sort(pieces, {}, &Piece::start);
  std::uint64_t covered = 0;
  for (auto piece = pieces.begin(); piece != pieces.end(); ++piece) {
    covered += element_count(piece->shape);
    if (shape.empty()) continue;
    for (auto later = piece + 1; later != pieces.end() && later->start[0] < piece->start[0] + piece->shape[0];
         ++later) {
      if (overlaps(*later, piece->start, piece->shape)) damaged("its pieces overlap at {}", to_string(later->start));
    }
  }
  if (covered != needed) damaged("its pieces hold {} elements, but shape {} has {}", covered, to_string(shape), needed);
  return assemble_grid(std::move(pieces), element_size, shape);
}

SourcePtr assemble_grid(std::vector<Piece> cells, std::size_t element_size, const Shape& shape) {
  const auto has_whole_rows = [&](const Piece& cell) {
    return shape.empty() || std::equal(shape.begin() + 1, shape.end(), cell.shape.begin() + 1);
  };
  if (std::ranges::all_of(cells, has_whole_rows)) return concatenate(sources_of(cells));
  return std::make_shared<Assembled>(std::move(cells), element_size, shape);
}

ReadStrings assemble_strings(std::vector<Piece> pieces, std::vector<ReadStrings> texts, const Shape& shape) {
  return [pieces = std::move(pieces), texts = std::move(texts), shape] {
    // The elements are numbered, and the numbers are assembled.
    std::vector<std::string> stored;
    std::vector<Piece> numbered = pieces;
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      std::string numbers;
      for (std::string& element : texts[i]()) {
        append<std::uint64_t>(numbers, stored.size());
        stored.push_back(std::move(element));
      }
      numbered[i].source = memory_source(std::move(numbers));
    }
    const std::string order = read_all(*assemble(std::move(numbered), 8, shape));
    std::vector<std::string> result;
    for (std::size_t at = 0; at < order.size(); at += 8)
      result.push_back(std::move(stored[load<std::uint64_t>(&order[at])]));
    return result;
  };
}

}  // namespace tensorkeep
