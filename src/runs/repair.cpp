#include "tensorkeep/runs/repair.h"

#include <set>

#include "formats/step_names.h"
#include "io/paths.h"
#include "store/thinning.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/runs/watcher.h"

namespace tensorkeep {
namespace {

constexpr double kSecondsToWait = 2;

/// A live trainer may be about to commit a step that was found, or to delete it. Then that happens within moments.
Findings compare_once_settled(FileSystem& fs, Ledger& ledger, const Observer& observer) {
  Findings findings = compare_with_folders(fs, ledger, Looker::kWriter);
  std::erase_if(findings.found, [&](const FoundStep& found) {
    const Entry& entry = found.entry;
    const bool was_pruned = found.cause == FoundStep::Cause::kNotDeleted;
    if (!was_pruned && found.cause != FoundStep::Cause::kNotCommitted) return false;
    const double since = was_pruned ? ledger.time_of_thinning(entry.name) : entry.time;
    return poll(std::min(kSecondsToWait, since + kSecondsToWait - now()), observer, [&] {
      ledger.refresh();
      const bool was_committed = !was_pruned && ledger.was_removed(entry.name);
      return was_committed || ledger.is_present(entry.name) || !fs.exists(join_path(entry.path, kManifestName));
    });
  });
  return findings;
}

}  // namespace

Repair repair_run(const std::string& folder, bool apply, const Context& context) {
  FileSystem& fs = *context.fs;
  if (!is_own_run(fs, folder))
    fail(
        "{}: not a run that tensorkeep wrote, so it has no journal to repair\n  hint: `tensorkeep info` says what it "
        "holds",
        folder);
  Ledger ledger(fs, folder);
  Findings findings = compare_once_settled(fs, ledger, context);
  Repair repair{.broken = findings.broken, .damaged_records = ledger.damaged_records()};
  std::set<std::string> to_hold(findings.to_hold.begin(), findings.to_hold.end());
  for (const std::string& name : ledger.present_before_damage()) to_hold.insert(name);
  for (const FoundStep& found : findings.found) {
    repair.recovered.push_back(found.entry);
    // Whoever puts a pruned step back and repairs the run wants it to stay.
    if (found.cause == FoundStep::Cause::kNotDeleted) to_hold.insert(found.entry.name);
  }
  for (const std::string& name : findings.missing) to_hold.erase(name);
  findings.to_hold.assign(to_hold.begin(), to_hold.end());
  repair.pinned = findings.to_hold;
  Listing listing = ledger.listing(false);
  mark_missing(findings.missing, listing);
  for (const Entry& entry : listing.entries) {
    if (entry.state == State::kMissing) repair.missing.push_back(entry);
  }
  repair.resumable = shed_without_marker(fs, ledger, ledger.present());
  // The same goes for a marker that a live trainer is about to write.
  poll(kSecondsToWait, context,
       [&] { return (repair.resumable = shed_without_marker(fs, ledger, repair.resumable)).empty(); });
  if (!apply) return repair;
  adopt_found(ledger, findings);
  ledger.remove("", [&] { return findings.missing; });
  ledger.unshed(repair.resumable);
  ledger.shed("", [&] {
    std::vector<std::string> names = ledger.present();
    std::erase_if(names, [&](const std::string& name) {
      return ledger.was_shed(name) || !fs.exists(join_path(join_path(folder, name), kStateRemovedMarker));
    });
    return names;
  });
  if (repair.damaged_records > 0) ledger.mark_repaired();
  return repair;
}

}  // namespace tensorkeep
