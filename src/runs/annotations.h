#pragma once

#include <memory>
#include <string>
#include <thread>

#include "store/ledger.h"
#include "tensorkeep/core/error.h"

// Scores and pins, for any run. Another trainer's directory gets a journal of its own, in ".tensorkeep", once
// something is recorded there.

namespace tensorkeep {

class Annotations {
 public:
  Annotations(FileSystem& fs, const std::string& folder);
  /// Of the run that holds `entry`.
  Annotations(FileSystem& fs, const Entry& entry);

  /// What records call an entry. For another trainer's, it changes if the checkpoint is written again.
  std::string key_of(const Entry& entry) const;
  const Ledger& ledger() const { return ledger_; }
  /// The first call records the steps that the journal has lost, if any.
  Ledger& ledger_to_append_to();

 private:
  FileSystem& fs_;
  bool own_;
  bool may_hide_losses_ = true;
  Ledger ledger_;
};

/// Adds recorded scores and pins to the listing of another trainer's directory.
void apply_annotations(FileSystem& fs, Listing& listing);

/// Keeps a checkpoint from being pruned while this object lives, and for at most `seconds` after its process dies.
class Lease {
 public:
  Lease(std::shared_ptr<FileSystem> fs, const Entry& entry, double seconds);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  /// False if it was pruned first. A reader that may not write to the run goes on without a pin.
  bool is_present() const { return present_; }

 private:
  void renew_until_released(const std::stop_token& stop, double seconds);

  std::shared_ptr<FileSystem> fs_;
  Annotations annotations_;
  std::string key_;
  std::string holder_;
  bool present_ = true;
  std::jthread renewer_;
};

/// Whether an error means that this process may only read the run.
bool is_read_only(const IoError& error);

}  // namespace tensorkeep
