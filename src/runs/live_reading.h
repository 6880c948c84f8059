#pragma once

#include <memory>
#include <vector>

#include "runs/annotations.h"

namespace tensorkeep {

/// Lets a reader choose saves from a run whose trainer prunes meanwhile. If one goes, the reader chooses again; and in
/// our own runs it then pins its choice, so that a fast trainer cannot overtake it for ever.
class LiveReading {
 public:
  enum class Pin : std::uint8_t { kOnceOvertaken, kAtOnce };

  explicit LiveReading(std::shared_ptr<FileSystem> fs, Pin pin = Pin::kOnceOvertaken)
      : fs_(std::move(fs)), pins_(pin == Pin::kAtOnce) {}

  /// Says that the reader has chosen `entry`. A pin lasts as long as this object.
  void take(const Entry& entry, const Listing& listing);

  /// Returns `read()`, which calls take().
  template <class Read>
  auto until_not_overtaken(const Read& read) {
    while (true) {
      try {
        return read();
      } catch (const Error& error) {
        if (!prepare_to_try_again(error)) throw;
      }
    }
  }

 private:
  bool prepare_to_try_again(const Error& error);

  std::shared_ptr<FileSystem> fs_;
  bool pins_;
  int tries_ = 0;
  std::vector<Entry> taken_;
  std::vector<std::unique_ptr<Lease>> leases_;
};

}  // namespace tensorkeep
