#include "tensorkeep/core/source.h"

#include <mutex>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "core/pages.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

void check_range(const Source& source, std::uint64_t offset, std::uint64_t size) {
  if (!fits(offset, size, source.size())) {
    damaged("{} bytes are needed at offset {}, but the data ends at {}\n  hint: it looks cut short", size, offset,
            source.size());
  }
}

void verify_all(const std::vector<SourcePtr>& sources) {
  for (const SourcePtr& source : sources) source->verify();
}

Access strictest_access(const std::vector<SourcePtr>& sources) {
  Access strictest = Access::kAny;
  for (const SourcePtr& source : sources) strictest = std::max(strictest, source->access());
  return strictest;
}

/// memcpy() goes past the cache only for far larger copies than one thread's share of a tensor, and so first reads all
/// that it is about to overwrite.
void copy_bytes(const std::byte* from, ByteSpan to) {
  std::size_t done = 0;
#if defined(__x86_64__)
  constexpr std::size_t kLargerThanCache = std::size_t{1} << 20;
  if (to.size() >= kLargerThanCache && reinterpret_cast<std::uintptr_t>(to.data()) % sizeof(__m128i) == 0) {
#pragma GCC unroll 4
    for (; done + sizeof(__m128i) <= to.size(); done += sizeof(__m128i))
      _mm_stream_si128(reinterpret_cast<__m128i*>(&to[done]),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
    _mm_sfence();
  }
#endif
  std::memcpy(to.data() + done, from + done, to.size() - done);
}

class Memory final : public Source {
 public:
  Memory(ByteView bytes, std::shared_ptr<const void> owner)
      : Source(bytes.size()), data_(bytes.data()), owner_(std::move(owner)) {}

  const std::byte* resident() const override { return data_; }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override { copy_bytes(data_ + offset, out); }

  const std::byte* data_;
  std::shared_ptr<const void> owner_;
};

class Repeated final : public Source {
 public:
  Repeated(std::string element, std::uint64_t size) : Source(size), element_(std::move(element)) {}

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    std::size_t done = std::min(element_.size(), out.size());
    for (std::size_t i = 0; i < done; ++i) out[i] = static_cast<std::byte>(element_[(offset + i) % element_.size()]);
    for (; done < out.size(); done *= 2) std::memcpy(&out[done], out.data(), std::min(done, out.size() - done));
  }

  std::string element_;
};

class Decoded final : public Source {
 public:
  Decoded(std::uint64_t size, std::function<std::string()> decode, SourcePtr drawn_from)
      : Source(size), decode_(std::move(decode)), drawn_from_(std::move(drawn_from)) {}

  void verify() const override {
    if (drawn_from_) drawn_from_->verify();
    const std::scoped_lock lock(mutex_);
    std::string().swap(bytes_);
  }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    const std::scoped_lock lock(mutex_);
    if (bytes_.empty()) {
      std::string bytes = decode_();
      if (bytes.size() != size()) damaged("holds {} bytes, but its shape needs {}", bytes.size(), size());
      bytes_ = std::move(bytes);
      served_ = 0;
    }
    std::memcpy(out.data(), bytes_.data() + offset, out.size());
    served_ += out.size();
    if (served_ >= size()) std::string().swap(bytes_);
  }

  std::function<std::string()> decode_;
  SourcePtr drawn_from_;
  mutable std::mutex mutex_;
  mutable std::string bytes_;
  mutable std::uint64_t served_ = 0;
};

class Deferred final : public Source {
 public:
  Deferred(std::uint64_t size, std::function<SourcePtr()> open, Access access)
      : Source(size), open_(std::move(open)), access_(access) {}

  void verify() const override {
    if (const SourcePtr source = unless_let_go()) source->verify();
  }
  Access access() const override { return access_; }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    std::unique_lock lock(mutex_);
    const SourcePtr source = opened();
    ++readers_;
    lock.unlock();
    // After a failure the count stays up, so the source is kept.
    source->read(offset, out);
    lock.lock();
    served_ += out.size();
    if (--readers_ > 0 || served_ < size()) return;
    source->verify();
    source_.reset();
    served_ = 0;
    was_let_go_ = true;
  }

  SourcePtr unless_let_go() const {
    const std::scoped_lock lock(mutex_);
    return was_let_go_ && !source_ ? nullptr : opened();
  }

  /// Requires the lock.
  SourcePtr opened() const {
    if (!source_) source_ = open_();
    if (source_->size() != size()) damaged("holds {} bytes, but its shape needs {}", source_->size(), size());
    return source_;
  }

  std::function<SourcePtr()> open_;
  Access access_;
  mutable std::mutex mutex_;
  mutable SourcePtr source_;
  mutable std::uint64_t served_ = 0;
  mutable int readers_ = 0;
  mutable bool was_let_go_ = false;
};

class Slice final : public DerivedSource {
 public:
  Slice(SourcePtr whole, std::uint64_t offset, std::uint64_t size)
      : DerivedSource(std::move(whole), size), offset_(offset) {}

  const std::byte* resident() const override { return inner().resident() ? inner().resident() + offset_ : nullptr; }

  std::optional<PlaceInFile> place() const {
    std::optional<PlaceInFile> found = place_in_file(inner());
    if (found) found->offset += offset_;
    return found;
  }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override { inner().read(offset_ + offset, out); }

  std::uint64_t offset_;
};

class Concatenation final : public Source {
 public:
  Concatenation(std::vector<SourcePtr> parts, std::vector<std::uint64_t> starts)
      : Source(starts.back()),
        parts_(std::move(parts)),
        starts_(std::move(starts)),
        access_(strictest_access(parts_)) {}

  void verify() const override { verify_all(parts_); }
  Access access() const override { return access_; }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    auto part = static_cast<std::size_t>(std::ranges::upper_bound(starts_, offset) - starts_.begin()) - 1;
    for (; !out.empty(); ++part) {
      const std::size_t count = std::min<std::uint64_t>(out.size(), starts_[part + 1] - offset);
      parts_[part]->read(offset - starts_[part], out.first(count));
      offset += count;
      out = out.subspan(count);
    }
  }

  std::vector<SourcePtr> parts_;
  std::vector<std::uint64_t> starts_;
  Access access_;
};

class ByteSwapped final : public ElementSource {
 public:
  using ElementSource::ElementSource;

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    const std::size_t width = element_size();
    inputs()[0]->read(first * width, {out, count * width});
    for (std::size_t i = 0; i < count; ++i) std::reverse(out + i * width, out + (i + 1) * width);
  }
};

class Labelled final : public DerivedSource {
 public:
  Labelled(const SourcePtr& source, std::string label)
      : DerivedSource(source, source->size()), label_(std::move(label)) {}

  void verify() const override {
    with_context(label_, [&] { inner().verify(); });
  }

  std::optional<PlaceInFile> place() const { return place_in_file(inner()); }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    with_context(label_, [&] { inner().read(offset, out); });
  }

  std::string label_;
};

}  // namespace

std::optional<PlaceInFile> place_in_file(const Source& source) {
  if (const auto* part = dynamic_cast<const Slice*>(&source)) return part->place();
  if (const auto* named = dynamic_cast<const Labelled*>(&source)) return named->place();
  const int descriptor = source.descriptor();
  return descriptor < 0 ? std::nullopt : std::optional(PlaceInFile{descriptor, 0});
}

void Source::read(std::uint64_t offset, ByteSpan out) const {
  check_range(*this, offset, out.size());
  if (!out.empty()) fill(offset, out);
}

void ElementSource::verify() const { verify_all(inputs_); }

Access ElementSource::access() const { return strictest_access(inputs_); }

void ElementSource::fill(std::uint64_t offset, ByteSpan out) const {
  while (!out.empty()) {
    const std::size_t skipped = offset % element_size_;
    std::size_t done = out.size() / element_size_ * element_size_;
    if (skipped == 0 && done > 0) {
      compute(offset / element_size_, done / element_size_, out.data());
    } else {
      const Buffer element(element_size_);
      compute(offset / element_size_, 1, element.data());
      done = std::min(element_size_ - skipped, out.size());
      std::memcpy(out.data(), element.data() + skipped, done);
    }
    offset += done;
    out = out.subspan(done);
  }
}

SourcePtr memory_source(std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  return borrowed_source(bytes_of(*owner), owner);
}

SourcePtr borrowed_source(ByteView bytes, std::shared_ptr<const void> owner) {
  return std::make_shared<Memory>(bytes, std::move(owner));
}

SourcePtr repeated_source(std::string element, std::uint64_t size) {
  return std::make_shared<Repeated>(std::move(element), size);
}

SourcePtr decoded_source(std::uint64_t size, std::function<std::string()> decode, SourcePtr drawn_from) {
  return std::make_shared<Decoded>(size, std::move(decode), std::move(drawn_from));
}

SourcePtr deferred_source(std::uint64_t size, std::function<SourcePtr()> open, Access access) {
  return std::make_shared<Deferred>(size, std::move(open), access);
}

SourcePtr slice(const SourcePtr& whole, std::uint64_t offset, std::uint64_t size) {
  check_range(*whole, offset, size);
  return size == whole->size() ? whole : std::make_shared<Slice>(whole, offset, size);
}

SourcePtr concatenate(std::vector<SourcePtr> parts) {
  if (parts.size() == 1) return parts.front();
  std::vector<std::uint64_t> starts{0};
  for (const SourcePtr& part : parts) starts.push_back(starts.back() + part->size());
  return std::make_shared<Concatenation>(std::move(parts), std::move(starts));
}

SourcePtr byte_swapped(SourcePtr source, std::size_t width) {
  if (width <= 1) return source;
  return std::make_shared<ByteSwapped>(std::vector{source}, source->size() / width, width);
}

SourcePtr labelled(const SourcePtr& source, std::string label) {
  return std::make_shared<Labelled>(source, std::move(label));
}

std::string read_range(const Source& source, std::uint64_t offset, std::uint64_t size) {
  check_range(source, offset, size);
  std::string bytes(size, '\0');
  source.read(offset, writable(bytes));
  return bytes;
}

std::string read_all(const Source& source, std::uint64_t limit) {
  if (source.size() > limit) fail("holds {} bytes; the limit is {}", source.size(), limit);
  std::string bytes = read_range(source, 0, source.size());
  source.verify();
  return bytes;
}

}  // namespace tensorkeep
