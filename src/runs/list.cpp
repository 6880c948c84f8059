#include "runs/list.h"

#include "runs/annotations.h"
#include "store/ledger.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/log.h"
#include "trainers/trainers.h"

namespace tensorkeep {
namespace {

/// A log that the user names takes the place of what the trainer recorded.
void score_from_log(FileSystem& fs, const RunOptions& options, Listing& listing) {
  const Log log = read_log(fs, options.log);
  std::ranges::copy(log.notes, std::back_inserter(listing.notes));
  Matched matched = match_log(log, listing, options);
  if (!listing.entries.empty() && matched.unmatched.empty() && std::ranges::all_of(matched.metrics, &Metrics::empty)) {
    fail(
        "{}: none of its scores belongs to a checkpoint of {}\n  hint: a score needs the step, epoch or name of its "
        "checkpoint",
        options.log, listing.folder);
  }
  for (std::size_t i = 0; i < listing.entries.size(); ++i) listing.entries[i].metrics = std::move(matched.metrics[i]);
  listing.unmatched = std::move(matched.unmatched);
  listing.metric.clear();
  listing.mode.reset();
  listing.named_best.clear();
  listing.best_copy.clear();
}

}  // namespace

Listing list_run(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail) {
  const bool ours = is_own_run(fs, folder);
  Listing listing = ours ? Ledger(fs, folder).listing() : list_other_trainer(fs, folder, options, detail);
  if (!ours) apply_annotations(fs, listing);
  if (detail == Detail::kScores && !options.log.empty()) score_from_log(fs, options, listing);
  return listing;
}

}  // namespace tensorkeep
