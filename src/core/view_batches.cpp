#include "core/view_batches.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "core/gather.h"
#include "core/views.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kBatchBytes = std::uint64_t{32} << 20;
/// Threads that read neighbouring parts of the output may be in this many batches at once.
constexpr std::size_t kBatchesKept = 3;
/// How much of a view is asked for at a time.
constexpr std::uint64_t kUsualReadBytes = std::uint64_t{4} << 20;
/// A view that reads no more than this many bytes for each of its own is left to itself, and to all threads.
constexpr double kTolerableWaste = 8;

struct StoredView {
  SourcePtr storage;
  std::size_t element_size;
  Shape shape;
  Shape strides;
  std::int64_t offset;

  std::uint64_t size() const { return element_count(shape) * element_size; }

  /// The boxes that write the elements [first, first + count) to `out`.
  void add_boxes(std::uint64_t first, std::uint64_t count, std::byte* out, std::vector<Box>& boxes) const {
    const Shape dense = contiguous_strides(shape);
    for_each_box(shape, first, count, [&](const Shape& start, const Shape& size, std::uint64_t skipped) {
      boxes.push_back(box_of_view(start, size, strides, dense, out + skipped * element_size));
      boxes.back().offset += offset;
    });
  }

  /// The largest box at the view's start that has at most `bytes`.
  Shape box_of_at_most(std::uint64_t bytes) const {
    Shape box = shape;
    auto room = static_cast<std::int64_t>(bytes / element_size);
    for (std::size_t i = box.size(); i-- > 0;) {
      box[i] = std::clamp<std::int64_t>(room, 1, shape[i]);
      room /= shape[i];
    }
    return box;
  }

  /// The bytes that are read for each that is wanted, if the view is read alone and `bytes` at a time.
  double waste(std::uint64_t bytes) const {
    const Shape box = box_of_at_most(bytes);
    const double cost =
        storage->access() == Access::kInOrder
            ? static_cast<double>(storage->size())
            : Gatherer::cost_of(box_of_view(Shape(box.size()), box, strides, strides, nullptr), element_size);
    return cost / static_cast<double>(element_count(box) * element_size);
  }

  bool gains_from_batches() const {
    // A view that is larger than its storage repeats elements, and so reads less than it gives.
    if (storage->resident() || size() > storage->size()) return false;
    if (waste(kUsualReadBytes) <= kTolerableWaste) return false;
    return size() <= kBatchBytes ||
           (storage->access() != Access::kInOrder && 2 * waste(kBatchBytes) < waste(kUsualReadBytes));
  }
};

/// Views, end to end. Small ones together make one batch, and a large one alone makes several.
struct ViewGroup {
  std::vector<StoredView> views;
  std::uint64_t size = 0;
  std::uint64_t batch_size = kBatchBytes;
  /// No view may join it once it has been read.
  bool is_closed = false;

  void gather(std::uint64_t begin, ByteSpan out) const {
    std::map<std::pair<SourcePtr, std::size_t>, std::vector<Box>> by_storage;
    std::uint64_t start = 0;
    for (const StoredView& view : views) {
      const std::uint64_t from = std::max(begin, start);
      const std::uint64_t to = std::min(begin + out.size(), start + view.size());
      view.add_boxes((from - start) / view.element_size, (to - from) / view.element_size, &out[from - begin],
                     by_storage[{view.storage, view.element_size}]);
      start += view.size();
    }
    for (auto& [stored, boxes] : by_storage) {
      const auto& [storage, element_size] = stored;
      const bool is_compressed = storage->access() == Access::kInOrder;
      Gatherer(element_size)
          .gather_together(is_compressed ? *memory_source(read_all(*storage)) : *storage, std::move(boxes));
    }
  }
};

}  // namespace

class ViewBatches::Batches {
 public:
  /// Where a view's bytes start.
  struct Place {
    std::size_t group;
    std::uint64_t offset;
  };

  Place add(StoredView view) {
    // A batch is kept to about what one of its views reads anyway, so that little is lost if only that one is wanted.
    const double cost = view.waste(kBatchBytes) * static_cast<double>(view.size());
    const auto room = static_cast<std::uint64_t>(std::min(2 * cost, double{kBatchBytes}));
    const std::scoped_lock lock(mutex_);
    if (groups_.empty() || groups_.back().is_closed || groups_.back().size + view.size() > room) groups_.emplace_back();
    ViewGroup& group = groups_.back();
    const Place place{groups_.size() - 1, group.size};
    // A batch that ended within a column would take a second pass over the rows.
    if (view.size() > kBatchBytes)
      group.batch_size = element_count(view.box_of_at_most(kBatchBytes)) * view.element_size;
    group.size += view.size();
    group.views.push_back(std::move(view));
    return place;
  }

  void read(Place place, ByteSpan out) {
    while (!out.empty()) {
      const std::scoped_lock lock(mutex_);
      Batch& batch = batch_at(place);
      const std::uint64_t skipped = place.offset - batch.start.offset;
      const std::size_t count = std::min<std::uint64_t>(out.size(), batch.bytes.size() - skipped);
      std::memcpy(out.data(), batch.bytes.data() + skipped, count);
      batch.served += count;
      if (batch.served >= batch.bytes.size()) kept_.pop_front();
      place.offset += count;
      out = out.subspan(count);
    }
  }

  void forget() {
    const std::scoped_lock lock(mutex_);
    kept_.clear();
  }

 private:
  struct Batch {
    Place start;
    Buffer bytes;
    std::uint64_t served = 0;
  };

  /// Makes it the first of `kept_`. Requires the lock.
  Batch& batch_at(const Place& place) {
    ViewGroup& group = groups_[place.group];
    const std::uint64_t start = place.offset / group.batch_size * group.batch_size;
    const auto found = std::ranges::find_if(
        kept_, [&](const Batch& batch) { return batch.start.group == place.group && batch.start.offset == start; });
    if (found != kept_.end()) {
      kept_.splice(kept_.begin(), kept_, found);
      return kept_.front();
    }
    if (kept_.size() == kBatchesKept) kept_.pop_back();
    group.is_closed = true;
    Buffer bytes(std::min(group.batch_size, group.size - start));
    group.gather(start, bytes.first(bytes.size()));
    kept_.push_front({{place.group, start}, std::move(bytes)});
    return kept_.front();
  }

  std::mutex mutex_;
  std::vector<ViewGroup> groups_;
  /// The one that was used last comes first.
  std::list<Batch> kept_;
};

class ViewBatches::BatchedView final : public DerivedSource {
 public:
  BatchedView(const StoredView& view, std::shared_ptr<Batches> batches)
      : DerivedSource(view.storage, view.size()), batches_(std::move(batches)), place_(batches_->add(view)) {}

  Access access() const override { return Access::kLargeBlocks; }

  void verify() const override {
    try {
      inner().verify();
    } catch (...) {
      // Or else a second try might find the storage sound, and be given the bytes of the first.
      batches_->forget();
      throw;
    }
  }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    batches_->read({place_.group, place_.offset + offset}, out);
  }

  std::shared_ptr<Batches> batches_;
  Batches::Place place_;
};

ViewBatches::ViewBatches() : batches_(std::make_shared<Batches>()) {}

SourcePtr ViewBatches::strided(const SourcePtr& storage, std::size_t element_size, const Shape& shape,
                               const Shape& strides, std::int64_t offset) {
  // This also checks that the view lies within the storage.
  SourcePtr alone = tensorkeep::strided(storage, element_size, shape, strides, offset);
  if (alone->size() == 0 || is_in_c_order(shape, strides)) return alone;
  const StoredView view{storage, element_size, shape, strides, offset};
  return view.gains_from_batches() ? std::make_shared<BatchedView>(view, batches_) : alone;
}

}  // namespace tensorkeep
