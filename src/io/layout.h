#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tensorkeep/core/source.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// A file's content from first byte to last, as yet unread. Writers build one; write_to() does all the I/O.
class Layout {
 public:
  Layout() = default;
  explicit Layout(std::string bytes) { add(std::move(bytes)); }
  explicit Layout(SourcePtr source) { add(std::move(source)); }

  void add(SourcePtr source);
  void append(const Layout& other);
  void add(std::string bytes) { add(memory_source(std::move(bytes))); }
  /// Bytes that depend on earlier ones, such as a checksum. `make` runs once everything before has been read.
  void add_later(std::uint64_t size, std::function<std::string()> make);
  /// Adds zeros up to a multiple of `alignment`.
  void pad_to(std::uint64_t alignment);

  std::uint64_t size() const { return starts_.back(); }
  SourcePtr as_source() const { return concatenate(pieces_); }

  /// Reads, computes and writes parts on several threads, then verifies every Source. Memory is a few parts.
  /// Calls `on_progress` with the bytes done, on the calling thread.
  void write_to(OutputFile& file, const std::function<void(std::uint64_t)>& on_progress) const;

 private:
  class Writer;
  class StreamWriter;

  std::vector<SourcePtr> pieces_;
  std::vector<bool> later_;
  std::vector<std::uint64_t> starts_{0};
};

}  // namespace tensorkeep
