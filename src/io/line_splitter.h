#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace tensorkeep {

/// Cuts blocks of text into lines, which end with LF, CRLF or CR. A UTF-8 byte-order mark is dropped.
class LineSplitter {
 public:
  /// The line is valid only during the call.
  explicit LineSplitter(std::function<void(std::string_view)> on_line) : on_line_(std::move(on_line)) {}

  /// Throws Error for UTF-16, and for a line over the limit on headers.
  void feed(std::string_view block);
  /// What follows the last line break so far.
  const std::string& unfinished_line() const { return unfinished_; }

 private:
  void hold(std::string_view part);

  std::function<void(std::string_view)> on_line_;
  std::string unfinished_;
  bool at_start_ = true;
  bool after_return_ = false;
};

}  // namespace tensorkeep
