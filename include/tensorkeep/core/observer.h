#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tensorkeep {

/// Starts a note which says that the result is probably of no use.
inline constexpr std::string_view kWarning = "warning: ";

/// Something routine that was done, which whoever asked for the operation would expect.
struct Tally {
  /// "copied", or "left out as training state".
  std::string action;
  /// "tensor", "value" or "file".
  std::string kind;
  std::vector<std::string> names;
};

/// How a caller follows an operation. All callbacks are optional, and run on the calling thread.
struct Observer {
  /// Bytes done and bytes in all; both 0 while waiting. Throw from it to cancel: nothing is left half-written.
  std::function<void(std::uint64_t done, std::uint64_t total)> on_progress;
  /// Something that the user should know: what was chosen, left out or changed.
  std::function<void(const std::string& message)> on_note;
  /// For callers that sum the routine up. Without it, each tally is a note.
  std::function<void(const Tally& tally)> on_tally;

  void progress(std::uint64_t done, std::uint64_t total) const {
    if (on_progress) on_progress(done, total);
  }
  void note(const std::string& message) const {
    if (on_note) on_note(message);
  }
  /// Does nothing if there are no names.
  void tally(std::string action, std::string kind, std::vector<std::string> names) const;
};

}  // namespace tensorkeep
