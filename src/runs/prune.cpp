#include "tensorkeep/runs/prune.h"

#include "io/paths.h"
#include "runs/annotations.h"
#include "runs/prune_plan.h"
#include "store/thinning.h"
#include "tensorkeep/core/text.h"
#include "trainers/trainers.h"

namespace tensorkeep {
namespace {

using MakePlan = std::function<PrunePlan()>;

/// Enters what the journal has lost, and deletes what earlier prunings left.
Undeleted tidy_own_run(FileSystem& fs, Ledger& ledger) {
  constexpr double kSecondsToDelete = 60;
  Findings findings = compare_with_folders(fs, ledger, Looker::kWriter);
  // A live trainer may be about to commit a step, or to delete one or its state.
  const auto is_recent = [&](const std::string& name) {
    return now() - ledger.time_of_thinning(name) < kSecondsToDelete;
  };
  std::erase_if(findings.found, [&](const FoundStep& found) {
    if (found.cause == FoundStep::Cause::kNotDeleted) return is_recent(found.entry.name);
    return found.cause == FoundStep::Cause::kNotCommitted || found.cause == FoundStep::Cause::kWriterReplaced;
  });
  Undeleted failures = clear_litter(fs, ledger.folder(), findings);
  try {
    adopt_found(ledger, findings);
    std::vector<std::string> settled = ledger.present();
    std::erase_if(settled, is_recent);
    failures.merge(finish_shedding(fs, ledger, settled));
  } catch (const IoError& error) {
    // Every listing takes these steps as adopted anyway.
    if (!is_out_of_space(error)) throw;
  }
  return failures;
}

/// The journal asks for the plan again if a save or a pin came in between.
PrunePlan apply_to_own_run(const std::string& folder, const MakePlan& make_plan, const Context& context) {
  FileSystem& fs = *context.fs;
  Ledger ledger(fs, folder);
  Undeleted failures = tidy_own_run(fs, ledger);
  PrunePlan plan;
  // On a full disk, some are gone before the plan is made for the last time.
  std::map<std::string, Verdict> acted_on;
  const auto choose = [&](const std::function<bool(const Verdict&)>& applies) {
    plan = make_plan();
    std::vector<std::string> names;
    for (const Verdict& verdict : plan.verdicts) {
      if (!applies(verdict)) continue;
      names.push_back(verdict.entry.name);
      acted_on[verdict.entry.name] = verdict;
    }
    return names;
  };
  const auto goes = [](const Verdict& verdict) { return verdict.reason.empty(); };
  const auto sheds = [](const Verdict& verdict) { return !verdict.shed_files.empty(); };
  failures.merge(remove_steps(fs, ledger, "", [&] { return choose(goes); }));
  PrunePlan outcome = plan;
  if (std::ranges::any_of(plan.verdicts, sheds))
    failures.merge(shed_steps(fs, ledger, "", [&] { return choose(sheds); }));
  for (Verdict& verdict : outcome.verdicts) {
    const std::string& name = verdict.entry.name;
    if (acted_on.contains(name) && (ledger.was_removed(name) || ledger.was_shed(name))) {
      verdict = acted_on[name];
    } else {
      verdict.shed_files.clear();
    }
  }
  note_held_steps(ledger, context);
  for (const auto& [name, why] : failures) context.note(text("{} could not be cleared: {}", name, why));
  return outcome;
}

void shed_other_trainers_save(FileSystem& fs, const Verdict& verdict) {
  const Entry& entry = verdict.entry;
  Annotations annotations(fs, entry);
  Entry recorded;
  const std::string key = annotations.key_of(entry);
  annotations.ledger().annotate(recorded, key);
  const std::string folder = fs.is_directory(entry.path) ? entry.path : folder_of(entry.path);
  for (const std::string& name : verdict.shed_files) {
    fs.remove(join_path(folder, name));
    const std::string subfolder = join_path(folder, folder_of(name));
    if (contains(name, "/") && fs.list(subfolder).empty()) fs.remove(subfolder);
  }
  // Scores are filed under a fingerprint, which a file that is gone may have had a part in.
  if (const std::string new_key = annotations.key_of(entry); recorded.evaluated && new_key != key)
    annotations.ledger_to_append_to().score(new_key, recorded.metrics);
}

void apply_to_other_trainer(const PrunePlan& plan, const RunOptions& options, FileSystem& fs) {
  std::vector<Entry> doomed;
  for (const Verdict& verdict : plan.verdicts) {
    if (verdict.reason.empty()) doomed.push_back(verdict.entry);
  }
  remove_other_trainers_saves(fs, plan.listing, doomed, options);
  for (const Verdict& verdict : plan.verdicts) {
    if (!verdict.shed_files.empty()) shed_other_trainers_save(fs, verdict);
  }
}

}  // namespace

std::vector<Verdict> prune_run(const std::string& folder, const Retention& rules, const RunOptions& options, bool apply,
                               const Context& context) {
  if (!rules.prunes() && !rules.keep_resumable) {
    fail(
        "nothing says what to keep\n  hint: give --keep-last, --keep-best, --keep-every, --keep-every-hours or "
        "--keep-resumable");
  }
  Examinations examined;
  const auto make_plan = [&] { return plan_pruning(folder, rules, options, examined, context); };
  PrunePlan plan = make_plan();
  if (apply && plan.listing.training.is_ours) {
    const std::vector<std::string> notes = plan.listing.notes;
    plan = apply_to_own_run(plan.listing.folder, make_plan, context);
    plan.listing.notes = notes;
  } else if (apply) {
    apply_to_other_trainer(plan, options, *context.fs);
  }
  const Listing& listing = plan.listing;
  for (const std::string& note : listing.notes) context.note(note);
  const bool knows_best =
      !quality_metrics(listing).empty() || !listing.best_copy.empty() || !listing.named_best.empty();
  if (rules.prunes() && !rules.keep_best && !listing.training.is_ours && !knows_best)
    context.note("no scores were found, so the best checkpoint is not known");
  return plan.verdicts;
}

}  // namespace tensorkeep
