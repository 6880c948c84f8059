#include "runs/run_writer.h"

#include <utility>

#include "io/paths.h"
#include "runs/links.h"
#include "store/shares.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Some stores that speak S3's protocol ignore the condition, and there two writers would overwrite each other's
/// records.
void require_conditional_writes(FileSystem& fs, const std::string& folder) {
  const std::string probe = temporary_path_for(join_path(folder, "probe"));
  const bool honoured = fs.write(probe, "first", false) && !fs.write(probe, "second", false);
  fs.remove(probe);
  if (!honoured)
    fail("{}: the store ignores conditional writes (If-None-Match), so a run cannot be kept safely in it", folder);
}

/// A metric that the scores lack may come later, from an evaluator. One that is nearly a score's name is more likely a
/// slip.
void note_misspelt_metric(const std::string& metric, const Entry& entry, const Observer& observer) {
  if (metric.empty()) return;
  try {
    resolve({.entries = {entry}}, {metric, Mode::kMin});
  } catch (const Error&) {
    std::vector<std::string> names;
    for (const auto& score : entry.metrics) names.push_back(score.first);
    if (const auto near = closest(metric, names))
      observer.note(text("the run's metric is {}, but step {} has no such score; did you mean {}?", quote(metric),
                         entry.step, quote(*near)));
  }
}

}  // namespace

RunWriter::RunWriter(std::shared_ptr<FileSystem> fs, std::string folder, Retention retention)
    : fs_(std::move(fs)), folder_(std::move(folder)), retention_(std::move(retention)), token_(random_token()) {
  retention_.validate();
}

std::string RunWriter::begin(std::int64_t step, const Observer& observer) {
  if (!ledger_) ledger_ = std::make_unique<Ledger>(*fs_, folder_);
  if (!taken_over_) {
    if (is_url(folder_)) require_conditional_writes(*fs_, folder_);
    ledger_->take_over(token_, retention_.criterion);
    taken_over_ = true;
    const Listing before = ledger_->listing(false);
    const auto newest = std::ranges::find_if(before.entries.rbegin(), before.entries.rend(), &Entry::usable);
    if (newest != before.entries.rend() && newest->step > step) {
      observer.note(text("{}: saving step {} rolls the run back from step {}; the later steps are abandoned", folder_,
                         step, newest->step));
    }
  }
  if (may_have_debris_) clear_debris();
  return join_path(folder_, Ledger::attempt_name(step, token_, ++attempts_));
}

Entry RunWriter::commit(const std::string& attempt, std::int64_t step, const std::vector<Value>& receipts,
                        const Metrics& metrics, const Observer& observer) {
  Entry entry{.step = step,
              .name = base_name(attempt),
              .path = attempt,
              .time = now(),
              .metrics = metrics,
              .state = State::kComplete,
              .counts = Counts::kSteps};
  for (const Value& receipt : receipts) {
    const auto diverged = diverged_tensors(receipt);
    if (diverged.empty() || !std::exchange(entry.finite, false)) continue;
    observer.note(text("{}: step {} has NaN or infinity in {}; the last checkpoint with finite weights will be kept",
                       folder_, step, some_of(diverged)));
  }
  if (!metrics.empty() && !std::exchange(has_had_scores_, true))
    note_misspelt_metric(retention_.criterion.metric, entry, observer);
  // A last save after the loop must not take the scores from the step that it replaces.
  if (const auto earlier = ledger_->find_step(step); earlier && has_same_weights(earlier->path, receipts, *fs_))
    entry.metrics.insert(earlier->metrics.begin(), earlier->metrics.end());
  try {
    write_manifest(attempt, step, entry.time, receipts, *fs_);
  } catch (...) {
    abort(attempt);
    throw;
  }
  // If this fails, the record may be there or not, so the folder is left for clear_debris() to judge.
  may_have_debris_ = true;
  try {
    ledger_->commit(token_, entry);
  } catch (const ReplacedError&) {
    abort(attempt);
    throw;
  }
  try {
    if (retention_.prunes()) prune(observer);
    may_have_debris_ = false;
  } catch (const IoError& error) {
    observer.note(text("step {} is saved, but pruning failed and will be tried again: {}", step, error.what()));
  } catch (const ReplacedError& error) {
    observer.note(text("step {} is saved, but nothing was pruned: {}", step, error.what()));
  }
  return entry;
}

void RunWriter::abort(const std::string& attempt) {
  try {
    fs_->remove(attempt);
    ledger_->refresh();
  } catch (const IoError&) {
    may_have_debris_ = true;
  }
  ledger_->require_writer(token_);
}

Entry RunWriter::save(std::int64_t step, const Checkpoint& checkpoint, const Metrics& metrics,
                      const Observer& observer) {
  const std::string attempt = begin(step, observer);
  Value receipt;
  try {
    receipt = write_step_part(attempt, {checkpoint}, {observer, fs_});
  } catch (...) {
    abort(attempt);
    throw;
  }
  return commit(attempt, step, {receipt}, metrics, observer);
}

void RunWriter::save(Team& team, std::int64_t step, const Checkpoint& checkpoint, const Metrics& metrics,
                     const Observer& observer) {
  const auto offer = [&] {
    Value inventory = inventory_of(checkpoint, team.rank());
    inventory.add("step", step);
    return inventory;
  };
  const auto share_out = [&](const std::vector<Value>& inventories) {
    for (std::size_t rank = 0; rank < inventories.size(); ++rank) {
      if (const std::int64_t theirs = inventories[rank]["step"].integer(); theirs != step)
        fail("rank {} saves step {}, but rank 0 saves step {}", rank, theirs, step);
    }
    Value plan = plan_shares(inventories);
    plan.add("attempt", base_name(begin(step, observer)));
    // A rank that is given up on may still be writing.
    may_have_debris_ = true;
    return plan;
  };
  const Value plan = team.agree(offer, share_out, observer);
  const std::string attempt = join_path(folder_, plan["attempt"].str());
  bool committing = false;
  try {
    team.agree([&] { return write_step_part(attempt, share_of(checkpoint, team.rank(), plan), {observer, fs_}); },
               [&](const std::vector<Value>& receipts) {
                 committing = true;
                 return Value(commit(attempt, step, receipts, metrics, observer).name);
               },
               observer);
  } catch (...) {
    if (team.rank() == 0 && !committing) abort(attempt);
    throw;
  }
}

void RunWriter::prune(const Observer& observer) {
  std::size_t backlog = 0;
  const auto doomed = ledger_->remove(token_, [&] {
    const Listing listing = ledger_->listing(false);
    const RetentionPlan plan = plan_retention(listing, retention_);
    backlog = plan.awaiting_score;
    std::optional<Links> links;
    std::vector<std::string> names;
    for (std::size_t i = 0; i < plan.reasons.size(); ++i) {
      if (plan.reasons[i]) continue;
      if (!links) links.emplace(*fs_, folder_, listing, Links::Reach::kBesideSaves);
      if (!links->link_to(listing.entries[i])) names.push_back(listing.entries[i].name);
    }
    return names;
  });
  for (const std::string& name : doomed) fs_->remove(join_path(folder_, name));
  if (backlog >= next_backlog_warning_) {
    observer.note(text("{}: {} are kept only because they have no score yet; is the evaluator running?", folder_,
                       count_of(backlog, "checkpoint")));
    next_backlog_warning_ = 2 * backlog;
  }
}

void RunWriter::clear_debris() {
  // The journal is flushed first: nothing is deleted on the word of a record that a crash could still take back.
  ledger_->refresh();
  ledger_->require_writer(token_);
  ledger_->tidy();
  for (const std::string& name : fs_->list(folder_)) {
    if (ledger_->is_debris(name, token_)) fs_->remove(join_path(folder_, name));
  }
  may_have_debris_ = false;
}

}  // namespace tensorkeep
