#include "io/layout.h"

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>

#include "tensorkeep/core/parallel.h"

namespace tensorkeep {
namespace {

/// More threads than cores, so that the cores stay busy while some threads wait for the disk.
std::size_t writing_threads() { return std::min<std::size_t>(core_count() + 2, 8); }

/// Lets a part wait until all earlier parts have been filled, or written.
class Turns {
 public:
  explicit Turns(std::size_t parts) : filled_(parts) {}

  /// Returns false if an earlier part has failed.
  bool wait_for_earlier(std::size_t part) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return failed_ || first_unfilled_ >= part; });
    return !failed_;
  }

  void finish(std::size_t part, bool succeeded) {
    const std::scoped_lock lock(mutex_);
    failed_ = failed_ || !succeeded;
    filled_[part] = true;
    while (first_unfilled_ < filled_.size() && filled_[first_unfilled_]) ++first_unfilled_;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<bool> filled_;
  std::size_t first_unfilled_ = 0;
  bool failed_ = false;
};

}  // namespace

class Layout::Writer {
 public:
  Writer(const Layout& layout, OutputFile& file)
      : layout_(layout),
        file_(file),
        part_size_(file.part_size()),
        parts_((layout.size() + part_size_ - 1) / part_size_),
        turns_(parts_),
        writes_(parts_) {}

  void run(const std::function<void(std::uint64_t)>& on_progress) {
    std::vector<Buffer> buffers(writing_threads());
    std::atomic<std::uint64_t> done = 0;
    parallel_for(parts_, buffers.size(), [&](std::size_t part, std::size_t worker) {
      const std::uint64_t offset = part * part_size_;
      const std::size_t size = std::min<std::uint64_t>(part_size_, layout_.size() - offset);
      bool is_written = false;
      try {
        const ByteView bytes = fill(part, size, buffers[worker]);
        turns_.finish(part, !bytes.empty());
        is_written = !bytes.empty() && (!file_.needs_order() || writes_.wait_for_earlier(part));
        if (is_written) file_.write(offset, bytes);
      } catch (...) {
        turns_.finish(part, false);
        writes_.finish(part, false);
        throw;
      }
      writes_.finish(part, is_written);
      if (!is_written) return;
      done += size;
      if (worker == 0) on_progress(done);
    });
  }

 private:
  /// Returns the part's bytes, or none if another part has failed.
  ByteView fill(std::size_t part, std::size_t size, Buffer& buffer) {
    const auto& starts = layout_.starts_;
    const std::uint64_t offset = part * part_size_;
    const auto first = static_cast<std::size_t>(std::ranges::upper_bound(starts, offset) - starts.begin()) - 1;
    const auto end = static_cast<std::size_t>(std::ranges::lower_bound(starts, offset + size) - starts.begin());
    if (const std::byte* memory = layout_.pieces_[first]->resident(); memory && end == first + 1) {
      return {memory + (offset - starts[first]), size};
    }
    if (buffer.size() < size) buffer = Buffer(size);
    const auto read = [&](std::size_t piece) {
      const std::uint64_t from = std::max(offset, starts[piece]);
      const std::uint64_t to = std::min(offset + size, starts[piece + 1]);
      layout_.pieces_[piece]->read(from - starts[piece], buffer.first(size).subspan(from - offset, to - from));
    };
    std::vector<std::size_t> waiting;
    for (std::size_t piece = first; piece < end; ++piece) {
      const bool continues_stream = starts[piece] < offset && layout_.pieces_[piece]->access() == Access::kInOrder;
      if (layout_.later_[piece] || continues_stream) {
        waiting.push_back(piece);
      } else {
        read(piece);
      }
    }
    if (!waiting.empty() && !turns_.wait_for_earlier(part)) return {};
    std::ranges::for_each(waiting, read);
    return buffer.first(size);
  }

  const Layout& layout_;
  OutputFile& file_;
  std::size_t part_size_;
  std::size_t parts_;
  Turns turns_;
  Turns writes_;
};

/// Neighbouring parts of a compressed piece cannot be read side by side. So here a thread takes whole pieces, and a
/// part that several threads fill is written by the last of them.
class Layout::StreamWriter {
 public:
  StreamWriter(const Layout& layout, OutputFile& file)
      : layout_(layout), whole_(layout.as_source()), file_(file), part_size_(file.part_size()) {}

  /// Where one piece is most of the file, it is better to write one part while the next is read.
  static bool suits(const Layout& layout, const OutputFile& file) {
    if (file.needs_order() || std::ranges::count(layout.later_, true) > 0) return false;
    std::uint64_t in_order = 0;
    std::uint64_t largest = 0;
    for (const SourcePtr& piece : layout.pieces_) {
      if (piece->access() == Access::kInOrder) in_order += piece->size();
      largest = std::max(largest, piece->size());
    }
    return in_order > layout.size() / 2 && largest <= layout.size() / 2;
  }

  void run(const std::function<void(std::uint64_t)>& on_progress) {
    const std::vector<Stretch> stretches = cut_into_stretches();
    std::atomic<std::uint64_t> done = 0;
    std::atomic<bool> has_failed = false;
    // Unpacking keeps the cores busy, and with more threads the longest stretch would get too small a share of them.
    const std::size_t threads = std::min(core_count() + 1, writing_threads());
    parallel_for(stretches.size(), threads, [&](std::size_t index, std::size_t worker) {
      try {
        for (std::uint64_t from = stretches[index].begin; from < stretches[index].end && !has_failed;) {
          const std::uint64_t to = std::min(stretches[index].end, round_up(from + 1, part_size_));
          fill(from, to);
          done += to - from;
          from = to;
          if (worker == 0) on_progress(done);
        }
      } catch (...) {
        has_failed = true;
        throw;
      }
    });
  }

 private:
  static constexpr std::size_t kPartsInStretch = 2;

  struct OpenPart {
    Buffer buffer;
    std::size_t filled = 0;
  };

  struct Stretch {
    std::uint64_t begin;
    std::uint64_t end;
  };

  /// The longest comes first, or else it may be left to one thread at the end. The rest stay in order, as each that is
  /// begun leaves a part open at either end.
  std::vector<Stretch> cut_into_stretches() const {
    std::vector<Stretch> stretches;
    std::uint64_t begin = 0;
    for (const std::uint64_t end : layout_.starts_) {
      if (end - begin >= kPartsInStretch * part_size_ || end == layout_.size())
        stretches.push_back({std::exchange(begin, end), end});
    }
    const auto longest =
        std::ranges::max_element(stretches, {}, [](const Stretch& one) { return one.end - one.begin; });
    std::rotate(stretches.begin(), longest, longest + 1);
    return stretches;
  }

  /// The range lies within one part.
  void fill(std::uint64_t from, std::uint64_t to) {
    const std::uint64_t offset = from / part_size_ * part_size_;
    const std::size_t size = std::min<std::uint64_t>(part_size_, layout_.size() - offset);
    std::unique_lock lock(mutex_);
    OpenPart& part = open_[offset];
    if (part.buffer.size() == 0) part.buffer = take_buffer();
    lock.unlock();
    whole_->read(from, part.buffer.first(size).subspan(from - offset, to - from));
    lock.lock();
    part.filled += to - from;
    if (part.filled < size) return;
    lock.unlock();
    file_.write(offset, part.buffer.first(size));
    lock.lock();
    spare_.push_back(std::move(open_.extract(offset).mapped().buffer));
  }

  /// Requires the lock.
  Buffer take_buffer() {
    if (spare_.empty()) return Buffer(std::min<std::uint64_t>(part_size_, layout_.size()));
    Buffer buffer = std::move(spare_.back());
    spare_.pop_back();
    return buffer;
  }

  const Layout& layout_;
  SourcePtr whole_;
  OutputFile& file_;
  std::size_t part_size_;
  std::mutex mutex_;
  /// By offset.
  std::map<std::uint64_t, OpenPart> open_;
  std::vector<Buffer> spare_;
};

void Layout::add(SourcePtr source) {
  starts_.push_back(size() + source->size());
  pieces_.push_back(std::move(source));
  later_.push_back(false);
}

void Layout::append(const Layout& other) {
  for (std::size_t i = 0; i < other.pieces_.size(); ++i) {
    add(other.pieces_[i]);
    later_.back() = other.later_[i];
  }
}

void Layout::add_later(std::uint64_t size, std::function<std::string()> make) {
  add(decoded_source(size, std::move(make)));
  later_.back() = true;
}

void Layout::pad_to(std::uint64_t alignment) {
  if (const std::uint64_t missing = round_up(size(), alignment) - size())
    add(repeated_source(std::string(1, '\0'), missing));
}

void Layout::write_to(OutputFile& file, const std::function<void(std::uint64_t)>& on_progress) const {
  if (StreamWriter::suits(*this, file)) {
    StreamWriter(*this, file).run(on_progress);
  } else {
    Writer(*this, file).run(on_progress);
  }
  for (const SourcePtr& piece : pieces_) piece->verify();
}

}  // namespace tensorkeep
