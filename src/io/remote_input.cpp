// Readers ask for 128 KiB at a time, and a bucket answers each request after tens of milliseconds. So an object is
// fetched in ranges that grow as more of it is read, several at once, and each is kept until it has been read.

#include <atomic>
#include <future>
#include <map>
#include <mutex>

#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/object_store.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kSmallestRange = std::uint64_t{64} << 10;
constexpr std::uint64_t kLargestRange = std::uint64_t{8} << 20;
constexpr std::uint64_t kRangesAtOnce = 8;
constexpr std::uint64_t kCacheBytes = std::uint64_t{512} << 20;

class RemoteInput;

/// What all open objects have fetched, and not yet read in full.
struct RangeCache {
  struct Range {
    std::uint64_t size;
    std::uint64_t unread;
    std::uint64_t used_at;
    std::shared_future<SourcePtr> bytes;
  };
  using Ranges = std::map<std::uint64_t, Range>;

  std::mutex mutex;
  std::map<const RemoteInput*, Ranges> objects;
  std::uint64_t held = 0;
  std::uint64_t clock = 0;
  /// Freeing a range may call into the client, so it waits until the lock is released.
  using Dropped = std::vector<std::shared_future<SourcePtr>>;

  void drop(const RemoteInput* object, std::uint64_t start, Dropped& dropped) {
    const auto ranges = objects.find(object);
    if (ranges == objects.end()) return;
    if (auto range = ranges->second.extract(start)) {
      held -= range.mapped().size;
      dropped.push_back(std::move(range.mapped().bytes));
    }
    if (ranges->second.empty()) objects.erase(ranges);
  }

  void make_room(Dropped& dropped) {
    while (held > kCacheBytes) {
      std::tuple<std::uint64_t, const RemoteInput*, std::uint64_t> oldest{UINT64_MAX, nullptr, 0};
      for (const auto& [object, ranges] : objects) {
        for (const auto& [start, range] : ranges) oldest = std::min(oldest, {range.used_at, object, start});
      }
      drop(std::get<1>(oldest), std::get<2>(oldest), dropped);
    }
  }
};

RangeCache& range_cache() {
  // Never destroyed: a Source may outlive static objects.
  static auto* const kCache = new RangeCache;
  return *kCache;
}

class RemoteInput final : public Source {
 public:
  RemoteInput(std::shared_ptr<ObjectStore> store, std::string url, const ObjectInfo& info)
      : Source(info.size), store_(std::move(store)), url_(std::move(url)), version_(info.version) {}

  ~RemoteInput() override {
    RangeCache::Dropped dropped;
    const std::scoped_lock lock(cache_.mutex);
    while (cache_.objects.contains(this)) cache_.drop(this, cache_.objects[this].begin()->first, dropped);
  }

  void verify() const override {
    const std::uint64_t fetched = fetched_;
    if (fetched == verified_) return;
    const auto now = store_->stat(url_);
    if (!now || now->version != version_ || now->size != size()) changed();
    verified_ = fetched;
  }

 private:
  struct Fetch {
    std::uint64_t start;
    std::uint64_t size;
    std::promise<SourcePtr> bytes;
  };

  void fill(std::uint64_t offset, ByteSpan out) const override {
    while (!out.empty()) {
      std::vector<Fetch> fetches;
      const auto [start, range] = claim(offset, out.size(), fetches);
      parallel_for(fetches.size(), fetches.size(), [&](std::size_t i, std::size_t) { fetch(fetches[i]); });
      const std::size_t count = std::min<std::uint64_t>(out.size(), start + range.size - offset);
      range.bytes.get()->read(offset - start, out.first(count));
      offset += count;
      out = out.subspan(count);
    }
  }

  /// The range that holds `offset`. If nobody has asked for it yet, the caller must fetch it.
  std::pair<std::uint64_t, RangeCache::Range> claim(std::uint64_t offset, std::uint64_t wanted,
                                                    std::vector<Fetch>& fetches) const {
    RangeCache::Dropped dropped;
    const std::scoped_lock lock(cache_.mutex);
    RangeCache::Ranges& ranges = cache_.objects[this];
    const auto holder = [&] {
      const auto after = ranges.upper_bound(offset);
      return after != ranges.begin() && std::prev(after)->first + std::prev(after)->second.size > offset
                 ? std::prev(after)
                 : ranges.end();
    };
    if (holder() == ranges.end()) plan(ranges, offset, wanted, fetches);
    auto& [start, range] = *holder();
    const std::uint64_t count = std::min(wanted, start + range.size - offset);
    delivered_ += count;
    range.unread -= std::min(range.unread, count);
    range.used_at = ++cache_.clock;
    std::pair result(start, range);
    // A header is read more than once.
    if (range.unread == 0 && range.size > kSmallestRange) cache_.drop(this, result.first, dropped);
    cache_.make_room(dropped);
    return result;
  }

  void plan(RangeCache::Ranges& ranges, std::uint64_t offset, std::uint64_t wanted, std::vector<Fetch>& fetches) const {
    // Many objects that are read side by side, as in an average, share the cache.
    const std::uint64_t share = kCacheBytes / (2 * kRangesAtOnce * cache_.objects.size());
    const bool streaming = delivered_ >= 8 * kSmallestRange && wanted >= kSmallestRange / 2;
    const std::uint64_t length =
        std::bit_floor(std::clamp(std::min(streaming ? kLargestRange : wanted, share), kSmallestRange, kLargestRange));
    const auto next = ranges.upper_bound(offset);
    const std::uint64_t limit = next == ranges.end() ? size() : next->first;
    std::uint64_t start = offset / length * length;
    if (next != ranges.begin()) start = std::max(start, std::prev(next)->first + std::prev(next)->second.size);
    const std::uint64_t count = streaming ? kRangesAtOnce : 1;
    while (start < limit && fetches.size() < count) {
      const std::uint64_t end = std::min(limit, (start / length + 1) * length);
      Fetch& added = fetches.emplace_back(Fetch{start, end - start});
      ranges[start] = {added.size, added.size, ++cache_.clock, added.bytes.get_future().share()};
      cache_.held += added.size;
      start = end;
    }
  }

  void fetch(Fetch& range) const {
    try {
      SourcePtr bytes = store_->get(url_, range.start, range.size);
      if (bytes->size() != range.size) changed();
      ++fetched_;
      range.bytes.set_value(std::move(bytes));
    } catch (...) {
      range.bytes.set_exception(std::current_exception());
      RangeCache::Dropped dropped;
      const std::scoped_lock lock(cache_.mutex);
      cache_.drop(this, range.start, dropped);
    }
  }

  [[noreturn]] void changed() const { fail("{}: the object changed while it was being read", url_); }

  std::shared_ptr<ObjectStore> store_;
  std::string url_;
  std::string version_;
  RangeCache& cache_ = range_cache();
  /// Under the cache's lock.
  mutable std::uint64_t delivered_ = 0;
  mutable std::atomic<std::uint64_t> fetched_ = 0;
  mutable std::atomic<std::uint64_t> verified_ = 0;
};

}  // namespace

SourcePtr open_object(std::shared_ptr<ObjectStore> store, const std::string& url, const ObjectInfo& info) {
  return std::make_shared<RemoteInput>(std::move(store), url, info);
}

}  // namespace tensorkeep
