#include "runs/list.h"

#include "runs/annotations.h"
#include "store/ledger.h"
#include "trainers/logs/scores.h"
#include "trainers/trainers.h"

namespace tensorkeep {

Listing list_run(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail) {
  const bool ours = is_own_run(fs, folder);
  Listing listing = ours ? Ledger(fs, folder).listing() : list_other_trainer(fs, folder, options, detail);
  if (!ours) apply_annotations(fs, listing);
  if (detail == Detail::kScores && !options.log.empty()) take_scores_from_named_log(fs, options, listing);
  return listing;
}

}  // namespace tensorkeep
