#include "core/gather.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <ranges>
#include <tuple>
#include <utility>

namespace tensorkeep {
namespace {

/// Reading this many unwanted bytes costs about as much as one more read.
constexpr std::int64_t kWorthSkipping = 4096;
constexpr auto kScratchBytes = static_cast<std::int64_t>(kBlockBytes);
/// A wider band would leave room for so few rows that each box got only a few elements at a time.
constexpr std::int64_t kWidestBandBytes = kScratchBytes / 16;

template <std::size_t kSize>
void copy_row(const std::byte* from, std::byte* to, const Axis& axis) {
  for (std::int64_t i = 0; i < axis.size; ++i)
    std::memcpy(to + i * axis.to * kSize, from + i * axis.from * kSize, kSize);
}

void copy_box(const std::byte* from, std::byte* to, std::span<const Axis> axes, std::int64_t element_size) {
  if (axes.empty()) {
    std::memcpy(to, from, element_size);
    return;
  }
  const Axis& axis = axes.front();
  if (axes.size() == 1 && axis.from == 1 && axis.to == 1) {
    std::memcpy(to, from, axis.size * element_size);
  } else if (axes.size() == 2 && axes[1].from == 1 && axes[1].to == 1) {
    const std::size_t row = axes[1].size * element_size;
    for (std::int64_t i = 0; i < axis.size; ++i)
      std::memcpy(to + i * axis.to * element_size, from + i * axis.from * element_size, row);
  } else if (axes.size() == 1 && element_size == 4) {
    copy_row<4>(from, to, axis);
  } else if (axes.size() == 1 && element_size == 2) {
    copy_row<2>(from, to, axis);
  } else {
    for (std::int64_t i = 0; i < axis.size; ++i) {
      copy_box(from + i * axis.from * element_size, to + i * axis.to * element_size, axes.subspan(1), element_size);
    }
  }
}

/// Leaves the axes that have more than one element, the widest stride first.
void put_in_stored_order(Box& box) {
  std::erase_if(box.axes, [](const Axis& axis) { return axis.size == 1; });
  std::ranges::stable_sort(box.axes, std::greater(), &Axis::from);
}

/// From the first element to the last.
std::int64_t span_of(std::span<const Axis> axes) {
  std::int64_t span = 1;
  for (const Axis& axis : axes) span += (axis.size - 1) * axis.from;
  return span;
}

// A box's rows are the steps along its first axis.

bool has_same_rows(const Box& a, const Box& b) {
  return a.axes[0].from == b.axes[0].from && a.axes[0].size == b.axes[0].size;
}

std::int64_t end_of_first_row(const Box& box) { return box.offset + span_of(std::span(box.axes).subspan(1)); }

}  // namespace

void for_each_box(const Shape& shape, std::uint64_t first, std::uint64_t count,
                  const std::function<void(const Shape&, const Shape&, std::uint64_t)>& action) {
  const Shape strides = contiguous_strides(shape);
  auto at = static_cast<std::int64_t>(first);
  const auto end = static_cast<std::int64_t>(first + count);
  while (at < end) {
    // The largest box that starts here and is contiguous in C order.
    std::size_t axis = 0;
    while (at % strides[axis] != 0 || strides[axis] > end - at) ++axis;
    Shape start(shape.size());
    for (std::size_t i = 0; i < start.size(); ++i) start[i] = at / strides[i] % shape[i];
    Shape size = shape;
    std::fill_n(size.begin(), axis, 1);
    size[axis] = std::min(shape[axis] - start[axis], (end - at) / strides[axis]);
    action(start, size, at - first);
    at += size[axis] * strides[axis];
  }
}

Box box_of_view(const Shape& start, const Shape& size, const Shape& strides, const Shape& dense_strides,
                std::byte* out) {
  std::vector<Axis> axes(size.size());
  for (std::size_t i = 0; i < axes.size(); ++i) axes[i] = {size[i], strides[i], dense_strides[i]};
  return {std::inner_product(start.begin(), start.end(), strides.begin(), std::int64_t{0}), std::move(axes), out};
}

void Gatherer::gather(const Source& storage, Box box) {
  put_in_stored_order(box);
  if (const std::byte* memory = storage.resident()) {
    copy_box(memory + box.offset * element_size_, box.out, box.axes, element_size_);
  } else {
    copy(storage, box.offset, box.axes, box.out);
  }
}

/// The box is halved until what it spans is small and not too sparse.
void Gatherer::copy(const Source& storage, std::int64_t offset, std::span<Axis> axes, std::byte* out) {
  const std::int64_t span = span_of(axes);
  const auto widest = std::ranges::find_if(axes, [](const Axis& axis) { return axis.size > 1; });
  const std::int64_t gap = widest == axes.end() ? 0 : widest->from - (span - (widest->size - 1) * widest->from);
  if (span * element_size_ <= kScratchBytes && gap * element_size_ <= kWorthSkipping) {
    storage.read(offset * element_size_, scratch_.first(span * element_size_));
    copy_box(scratch_.data(), out, axes, element_size_);
    return;
  }
  const Axis whole = *widest;
  const std::int64_t half = whole.size / 2;
  widest->size = half;
  copy(storage, offset, axes, out);
  widest->size = whole.size - half;
  copy(storage, offset + half * whole.from, axes, out + half * whole.to * element_size_);
  widest->size = whole.size;
}

void Gatherer::gather_together(const Source& storage, std::vector<Box> boxes) {
  for (Box& box : boxes) {
    put_in_stored_order(box);
    if (box.axes.empty()) box.axes.push_back({1, 0, 0});
  }
  std::ranges::sort(boxes, {},
                    [](const Box& box) { return std::tuple(box.axes[0].from, box.axes[0].size, box.offset); });
  for (auto first = boxes.begin(); first != boxes.end();) {
    std::int64_t end = end_of_first_row(*first);
    const auto lies_in_band = [&](const Box& box) {
      return has_same_rows(*first, box) && (box.offset - end) * element_size_ <= kWorthSkipping &&
             (box.offset - first->offset) * element_size_ < kWidestBandBytes;
    };
    auto beyond = first + 1;
    for (; beyond != boxes.end() && lies_in_band(*beyond); ++beyond) end = std::max(end, end_of_first_row(*beyond));
    if (beyond == first + 1) {
      gather(storage, std::move(*first));
    } else {
      gather_band(storage, {first, beyond}, end - first->offset);
    }
    first = beyond;
  }
}

/// The boxes have the same rows, and in each row lie within `width` elements from where the first box does.
void Gatherer::gather_band(const Source& storage, std::span<Box> boxes, std::int64_t width) {
  const Axis rows = boxes[0].axes[0];
  const std::int64_t start = boxes[0].offset;
  if (width * element_size_ > kScratchBytes) {
    for (std::int64_t row = 0; row < rows.size; ++row) {
      std::vector<Box> in_row;
      for (const Box& box : boxes) {
        in_row.push_back({box.offset + row * rows.from,
                          {box.axes.begin() + 1, box.axes.end()},
                          box.out + row * box.axes[0].to * element_size_});
      }
      gather_together(storage, std::move(in_row));
    }
    return;
  }
  const bool skips_gaps = (rows.from - width) * element_size_ > kWorthSkipping;
  const std::int64_t stride_in_scratch = skips_gaps ? width : rows.from;
  const std::int64_t rows_at_once =
      1 + (kScratchBytes / element_size_ - width) / std::max<std::int64_t>(stride_in_scratch, 1);
  const auto read = [&](std::int64_t row, std::int64_t place, std::int64_t count) {
    storage.read((start + row * rows.from) * element_size_,
                 ByteSpan(scratch_.data() + place * element_size_, count * element_size_));
  };
  for (std::int64_t first = 0; first < rows.size; first += rows_at_once) {
    const std::int64_t count = std::min(rows_at_once, rows.size - first);
    if (skips_gaps) {
      for (std::int64_t i = 0; i < count; ++i) read(first + i, i * width, width);
    } else {
      read(first, 0, (count - 1) * rows.from + width);
    }
    for (Box& box : boxes) {
      box.axes[0].size = count;
      box.axes[0].from = stride_in_scratch;
      copy_box(scratch_.data() + (box.offset - start) * element_size_, box.out + first * box.axes[0].to * element_size_,
               box.axes, element_size_);
    }
  }
}

double Gatherer::cost_of(Box box, std::size_t element_size) {
  put_in_stored_order(box);
  auto span = static_cast<double>(element_size);
  double cost = span;
  for (const Axis& axis : std::views::reverse(box.axes)) {
    span += static_cast<double>((axis.size - 1) * axis.from) * static_cast<double>(element_size);
    cost = std::min(span, static_cast<double>(axis.size) * (cost + kWorthSkipping));
  }
  return cost;
}

}  // namespace tensorkeep
