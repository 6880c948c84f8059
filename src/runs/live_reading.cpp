#include "runs/live_reading.h"

#include "runs/list.h"
#include "store/recovery.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/runs/watcher.h"

namespace tensorkeep {

void LiveReading::take(const Entry& entry, const Listing& listing) {
  taken_.push_back(entry);
  if (!pins_ || !listing.training.is_ours) return;
  leases_.push_back(std::make_unique<Lease>(fs_, entry, WatchOptions().lease_seconds));
  if (!leases_.back()->is_present()) fail<NotFoundError>("{}: it has just been pruned", entry.path);
}

bool LiveReading::prepare_to_try_again(const Error& error) {
  const auto is_gone = [&](const Entry& entry) { return was_pruned_meanwhile(*fs_, entry); };
  if (++tries_ == kMostTriesOnLiveRun || std::ranges::none_of(taken_, is_gone)) {
    for (const Entry& entry : taken_) {
      if (dynamic_cast<const DamagedError*>(&error) && names_entry(error.what(), entry))
        report_damage(*fs_, entry.path);
    }
    return false;
  }
  taken_.clear();
  leases_.clear();
  pins_ = true;
  return true;
}

}  // namespace tensorkeep
