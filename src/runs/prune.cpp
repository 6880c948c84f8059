#include "tensorkeep/runs/prune.h"

#include <unordered_set>

#include "io/paths.h"
#include "runs/annotations.h"
#include "runs/list.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/statistics.h"
#include "trainers/trainers.h"

namespace tensorkeep {
namespace {

/// Reads all of an entry, and marks it if it is damaged or has diverged. Returns whether it is sound.
bool prove(Entry& entry, const Context& context) {
  const auto checkpoint = open_entry(*context.fs, entry);
  if (!checkpoint) return false;
  const auto scans = scan(*checkpoint, {.keep_going = true}, context);
  for (std::size_t i = 0; i < scans.size(); ++i) {
    if (checkpoint->tensors[i].role == Role::kModel && scans[i].statistics.nan > 0) entry.finite = false;
    if (scans[i].damage.empty()) continue;
    entry.state = State::kIncomplete;
    entry.problem = scans[i].damage;
  }
  return entry.usable() && entry.finite;
}

/// Plans until all that the plan relies on, the newest sound checkpoint and the best ones, has been read and is whole.
RetentionPlan proven_plan(Listing& listing, const Retention& rules, std::unordered_set<std::string>& proven,
                          const Context& context) {
  const auto holds_up = [&](Entry& entry) {
    return proven.contains(entry.name) || (prove(entry, context) && proven.insert(entry.name).second);
  };
  for (auto entry = listing.entries.rbegin(); entry != listing.entries.rend(); ++entry) {
    if (entry->usable() && entry->finite && holds_up(*entry)) break;
  }
  while (true) {
    RetentionPlan plan = plan_retention(listing, rules);
    bool stands = true;
    for (std::size_t i = 0; i < plan.reasons.size(); ++i) {
      Entry& entry = listing.entries[i];
      if (plan.reasons[i] && std::string_view(plan.reasons[i]) == "best" && entry.finite)
        stands = holds_up(entry) && stands;
    }
    if (stands) return plan;
  }
}

/// A log that cannot be read may be the one that says which checkpoint is best.
void refuse_unreadable_logs(FileSystem& fs, const Listing& listing, const RunOptions& options) {
  if (is_own_run(fs, listing.folder)) return;
  if (const auto problems = unreadable_logs(fs, listing, options); !problems.empty()) {
    fail(
        "the best checkpoint is not known, as a log cannot be read: {}\n  hint: mend it, name another with --log, or "
        "give --keep-best 0",
        problems[0]);
  }
}

/// Files of one step may be parts of one checkpoint, so they stay or go together.
void keep_steps_whole(const Listing& listing, RetentionPlan& plan) {
  std::unordered_set<std::int64_t> kept;
  for (std::size_t i = 0; i < plan.reasons.size(); ++i) {
    if (plan.reasons[i] && listing.entries[i].usable()) kept.insert(listing.entries[i].step);
  }
  for (std::size_t i = 0; i < plan.reasons.size(); ++i) {
    if (!plan.reasons[i] && listing.entries[i].usable() && kept.contains(listing.entries[i].step))
      plan.reasons[i] = "of the same step as one that is kept";
  }
}

void delete_files(FileSystem& fs, const Listing& listing, const std::vector<std::string>& names,
                  const RunOptions& options) {
  const bool tensorflow = listing.trainer == kTensorFlow || listing.trainer == kAthena;
  if (tensorflow) {
    remove_tensorflow_checkpoints(fs, listing.folder, names, options);
    return;
  }
  for (const std::string& name : names) fs.remove(join_path(listing.folder, name));
}

}  // namespace

std::vector<Verdict> prune_run(const std::string& folder, const Retention& rules, const RunOptions& options, bool apply,
                               const Context& context) {
  if (!rules.prunes())
    fail("nothing says what to keep\n  hint: give --keep-last, --keep-best, --keep-every or --keep-every-hours");
  FileSystem& fs = *context.fs;
  std::vector<Verdict> verdicts;
  std::vector<std::string> doomed;
  std::unordered_set<std::string> proven;
  Listing listing;
  const auto decide = [&] {
    listing = list_run(fs, folder, options, Detail::kScores);
    if (listing.entries.empty()) fail<NotFoundError>("{}: no checkpoints", folder);
    for (Entry& entry : listing.entries) check(fs, entry);
    if (rules.keep_best != 0) refuse_unreadable_logs(fs, listing, options);
    // Whatever was asked for by name must be understood before anything is deleted.
    const bool has_scores = !quality_metrics(listing).empty();
    if (rules.keep_best != 0 && has_scores && (!rules.criterion.metric.empty() || !listing.unmatched.empty()))
      resolve(listing, rules.criterion);
    RetentionPlan plan = proven_plan(listing, rules, proven, context);
    keep_steps_whole(listing, plan);
    verdicts.clear();
    doomed.clear();
    for (std::size_t i = 0; i < plan.reasons.size(); ++i) {
      const Entry& entry = listing.entries[i];
      if (entry.state == State::kRemoved) continue;
      verdicts.push_back({entry, plan.reasons[i] ? plan.reasons[i] : ""});
      if (!plan.reasons[i]) doomed.push_back(entry.name);
    }
    return doomed;
  };
  decide();
  if (apply && is_own_run(fs, listing.folder)) Ledger(fs, listing.folder).remove("", decide);
  if (apply) delete_files(fs, listing, doomed, options);
  for (const std::string& note : listing.notes) context.note(note);
  return verdicts;
}

}  // namespace tensorkeep
