#include "io/lines.h"

#include <utility>

#include "core/limits.h"
#include "io/inflate.h"
#include "io/line_splitter.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

void LineSplitter::feed(std::string_view block) {
  if (std::exchange(at_start_, false)) {
    refuse_utf16(block);
    if (block.starts_with("\xef\xbb\xbf")) block.remove_prefix(3);
  }
  // Each is looked for anew only once it is passed, so that a block without one is searched once.
  std::size_t next_feed = block.find('\n');
  std::size_t next_return = block.find('\r');
  for (std::size_t start = 0; start < block.size();) {
    if (std::exchange(after_return_, false) && block[start] == '\n') ++start;
    if (next_feed < start) next_feed = block.find('\n', start);
    if (next_return < start) next_return = block.find('\r', start);
    const std::size_t end = std::min(next_feed, next_return);
    if (end == std::string_view::npos) {
      hold(block.substr(start));
      return;
    }
    if (unfinished_.empty()) {
      on_line_(block.substr(start, end - start));
    } else {
      hold(block.substr(start, end - start));
      on_line_(unfinished_);
      unfinished_.clear();
    }
    after_return_ = end == next_return;
    start = end + 1;
  }
}

void LineSplitter::hold(std::string_view part) {
  unfinished_.append(part);
  if (unfinished_.size() > limits::kHeaderBytes)
    fail("a line is longer than the limit of {} bytes", limits::kHeaderBytes);
}

void refuse_utf16(std::string_view start) {
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff"))
    fail("this is UTF-16 text\n  hint: save it as UTF-8");
}

void for_each_line(FileSystem& fs, const std::string& path, const std::function<void(std::string_view)>& on_line) {
  const SourcePtr file = fs.open(path);
  with_context(path, [&] {
    LineSplitter lines(on_line);
    read_unzipped(*file, [&](std::string_view block) { lines.feed(block); });
    if (!lines.unfinished_line().empty()) on_line(lines.unfinished_line());
  });
}

std::vector<std::string> read_lines(FileSystem& fs, const std::string& path) {
  std::vector<std::string> lines;
  for_each_line(fs, path, [&](std::string_view line) { lines.emplace_back(line); });
  return lines;
}

}  // namespace tensorkeep
