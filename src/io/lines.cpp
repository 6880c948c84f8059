#include "io/lines.h"

#include <utility>

#include "core/limits.h"
#include "io/inflate.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Cuts blocks of text into lines.
class LineSplitter {
 public:
  explicit LineSplitter(const std::function<void(std::string_view)>& on_line) : on_line_(on_line) {}

  void feed(std::string_view block) {
    if (std::exchange(at_start_, false)) {
      refuse_utf16(block);
      if (block.starts_with("\xef\xbb\xbf")) block.remove_prefix(3);
    }
    while (!block.empty()) {
      if (std::exchange(after_return_, false) && block.front() == '\n') block.remove_prefix(1);
      const auto end = static_cast<std::size_t>(
          std::ranges::find_if(block, [](char c) { return c == '\n' || c == '\r'; }) - block.begin());
      line_.append(block.substr(0, end));
      if (line_.size() > limits::kHeaderBytes)
        fail("a line is longer than the limit of {} bytes", limits::kHeaderBytes);
      if (end == block.size()) return;
      after_return_ = block[end] == '\r';
      on_line_(line_);
      line_.clear();
      block.remove_prefix(end + 1);
    }
  }

  void finish() {
    if (!line_.empty()) on_line_(line_);
  }

 private:
  const std::function<void(std::string_view)>& on_line_;
  std::string line_;
  bool at_start_ = true;
  bool after_return_ = false;
};

}  // namespace

void refuse_utf16(std::string_view start) {
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff"))
    fail("this is UTF-16 text\n  hint: save it as UTF-8");
}

void for_each_line(FileSystem& fs, const std::string& path, const std::function<void(std::string_view)>& on_line) {
  const SourcePtr file = fs.open(path);
  with_context(path, [&] {
    LineSplitter lines(on_line);
    read_unzipped(*file, [&](std::string_view block) { lines.feed(block); });
    lines.finish();
  });
}

std::vector<std::string> read_lines(FileSystem& fs, const std::string& path) {
  std::vector<std::string> lines;
  for_each_line(fs, path, [&](std::string_view line) { lines.emplace_back(line); });
  return lines;
}

}  // namespace tensorkeep
