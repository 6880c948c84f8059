#include "runs/run_writer.h"

#include <utility>

#include "containers/tree_json.h"
#include "io/partial_outputs.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Two copies are used in turn, so the one that is wanted is in one of the last few steps.
constexpr std::size_t kStepsToReuseFrom = 3;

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
    // Both ways, as "train_loss" is no slip for "val_loss".
    if (const auto near = closest(metric, names); near && closest(*near, {metric}))
      observer.note(text("the run's metric is {}, but step {} has no such score; did you mean {}?", quote(metric),
                         entry.step, quote(*near)));
  }
}

Value to_value(const Metrics& metrics) {
  const Value scores = Value::map();
  for (const auto& [name, score] : metrics) scores.add(name, score);
  std::vector<std::string> left_out;
  return encode_tree(scores, left_out);
}

Value to_value(const RunWriter::Start& start) {
  return Value::map({{"attempt", start.attempt},
                     {"newest", Value::list_of(start.earlier.newest)},
                     {"kept", start.earlier.kept},
                     {"damage_reports", start.earlier.damage_reports}});
}

RunWriter::Start start_from(const Value& message) {
  RunWriter::Start start{message["attempt"].str()};
  for (const Value& name : message["newest"].items()) start.earlier.newest.push_back(name.str());
  start.earlier.kept = message["kept"].str();
  start.earlier.damage_reports = message["damage_reports"].integer();
  return start;
}

}  // namespace

RunWriter::RunWriter(std::shared_ptr<FileSystem> fs, std::string folder, Retention retention)
    : fs_(std::move(fs)), folder_(std::move(folder)), retention_(std::move(retention)), token_(random_token()) {
  retention_.validate();
}

void RunWriter::take_over(std::int64_t step, const Observer& observer) {
  if (is_url(folder_)) require_conditional_writes(*fs_, folder_);
  // Steps are adopted first. After our own record, their writer would look as if it had been replaced in time.
  const Findings findings = compare_with_folders(*fs_, *ledger_, Looker::kWriter);
  clear_litter(*fs_, folder_, findings);
  adopt_found(*ledger_, findings);
  ledger_->take_over(token_, retention_.criterion, retention_.rules());
  taken_over_ = true;
  Listing before = ledger_->listing(false);
  describe_findings(findings, *ledger_, before);
  for (const std::string& note : before.notes) observer.note(note);
  if (retention_.prunes() && findings.to_hold.empty()) note_held_steps(*ledger_, observer);
  const auto newest = std::ranges::find_if(before.entries.rbegin(), before.entries.rend(), &Entry::usable);
  if (newest != before.entries.rend() && newest->step > step) {
    observer.note(text("{}: saving step {} rolls the run back from step {}; the later steps are abandoned", folder_,
                       step, newest->step));
  }
}

void RunWriter::clear_debris(const Observer& observer) {
  try {
    ledger_->tidy();
  } catch (const IoError&) {  // NOLINT(bugprone-empty-catch): litter in the journal harms nobody.
  }
  Findings findings = compare_with_folders(*fs_, *ledger_, Looker::kWriter);
  // The unfinished folders of a writer that came after us are its own business.
  ledger_->require_writer(token_);
  std::erase_if(findings.found, [&](const FoundStep& found) { return pruning_->is_undeleted(found.entry.name); });
  adopt_found(*ledger_, findings);
  pruning_->clear(findings, observer);
  may_have_debris_ = false;
}

RunWriter::Start RunWriter::begin(std::int64_t step, const Metrics& metrics, const Observer& observer) {
  if (ledger_) {
    ledger_->refresh();
  } else {
    ledger_ = std::make_unique<Ledger>(*fs_, folder_);
    pruning_ = std::make_unique<WriterPruning>(*fs_, *ledger_, retention_, token_);
  }
  if (!taken_over_) take_over(step, observer);
  ledger_->require_writer(token_);
  if (may_have_debris_) clear_debris(observer);
  return {Attempt{step, token_, ++attempts_}.name(),
          {ledger_->present(kStepsToReuseFrom), newest_to_outlast(step, metrics), ledger_->damage_reports()}};
}

std::string RunWriter::newest_to_outlast(std::int64_t step, const Metrics& metrics) const {
  if (!retention_.prunes()) return join(ledger_->present(1), "");
  Listing listing = ledger_->listing(false);
  for (Entry& entry : listing.entries) {
    if (entry.step >= step) entry.state = State::kAbandoned;
  }
  listing.entries.push_back({.step = step, .time = now(), .metrics = metrics, .state = State::kComplete});
  const RetentionPlan plan = plan_retention(listing, retention_);
  for (std::size_t i = listing.entries.size() - 1; i-- > 0;) {
    if (plan.reasons[i]) return listing.entries[i].name;
  }
  return "";
}

Entry RunWriter::commit(const std::string& attempt, std::int64_t step, const std::vector<Value>& receipts,
                        const Metrics& metrics, const Observer& observer) {
  Entry entry{.step = step,
              .name = attempt,
              .path = join_path(folder_, attempt),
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
  try {
    for (const Value& receipt : receipts) {
      for (const Value& name : receipt["damaged_steps"].items()) {
        if (!ledger_->was_found_damaged(name.str())) ledger_->report_damage(name.str());
      }
    }
    // A last save after the loop must not take the scores from the step that it replaces, nor those yet to come.
    if (const auto earlier = ledger_->find_step(step); earlier && has_same_weights(earlier->path, receipts, *fs_)) {
      ledger_->share_scores(attempt, earlier->name);
      entry.metrics.insert(earlier->metrics.begin(), earlier->metrics.end());
    }
    const StepRecord record{step, entry.time, entry.finite, entry.metrics, ledger_->criterion(), ledger_->length()};
    pruning_->add(attempt, write_manifest(entry.path, record, receipts, *fs_));
  } catch (...) {
    abort(attempt);
    throw;
  }
  // If this fails, the record may be there or not. The step is whole, so clear_debris() adopts it.
  may_have_debris_ = true;
  try {
    ledger_->commit(token_, entry);
  } catch (const ReplacedError&) {
    abort(attempt);
    throw;
  }
  try {
    pruning_->prune(observer);
    may_have_debris_ = false;
  } catch (const IoError& error) {
    observer.note(text("step {} is saved, but pruning failed and will be tried again: {}", step, error.what()));
  } catch (const ReplacedError& error) {
    observer.note(text("step {} is saved, but nothing was pruned: {}", step, error.what()));
  }
  return entry;
}

void RunWriter::abort(const std::string& attempt) {
  may_have_debris_ = true;
  try {
    ledger_->refresh();
  } catch (const IoError&) {  // NOLINT(bugprone-empty-catch): the first error is the one to report.
  }
  // Another writer may have adopted it.
  if (!ledger_->is_present(attempt)) delete_steps(*fs_, folder_, {attempt});
  ledger_->require_writer(token_);
}

StepWriter& RunWriter::step_writer_for(int rank) {
  if (!step_writer_ || step_writer_->rank() != rank) step_writer_ = std::make_unique<StepWriter>(fs_, folder_, rank);
  return *step_writer_;
}

Entry RunWriter::save(std::int64_t step, StepPart state, const Metrics& metrics, const Observer& observer) {
  const Start start = begin(step, metrics, observer);
  Value receipt;
  try {
    receipt = step_writer_for(0).write(start.attempt, std::move(state), start.earlier, observer);
  } catch (...) {
    abort(start.attempt);
    throw;
  }
  return commit(start.attempt, step, {receipt}, metrics, observer);
}

void RunWriter::save(Team& team, std::int64_t step, StepPart state, const Metrics& metrics, const Observer& observer) {
  const auto offer = [&] {
    take_boxes_apart(state.checkpoint);
    Value inventory = inventory_of(state.checkpoint, team.rank(), state.hashes);
    inventory.add("step", step);
    inventory.add("metrics", to_value(metrics));
    return inventory;
  };
  // Only a pipeline's last stage has a loss.
  Metrics of_all;
  const auto share_out = [&](const std::vector<Value>& inventories) {
    for (std::size_t rank = 0; rank < inventories.size(); ++rank) {
      if (const std::int64_t theirs = inventories[rank]["step"].integer(); theirs != step)
        fail("rank {} saves step {}, but rank 0 saves step {}", rank, theirs, step);
      const Value scores = decode_tree(inventories[rank]["metrics"]);
      for (const auto& [name, score] : scores.entries()) of_all.emplace(name.str(), score.number());
    }
    Value plan = plan_shares(inventories, last_writers_);
    plan.add("start", to_value(begin(step, of_all, observer)));
    // A rank that is given up on may still be writing.
    may_have_debris_ = true;
    return plan;
  };
  const Value plan = team.agree(offer, share_out, observer);
  const Start start = start_from(plan["start"]);
  const auto write_share = [&] {
    state.checkpoint = share_of(state.checkpoint, team.rank(), plan);
    if (team.rank() > 0) state.side_files.clear();
    return step_writer_for(team.rank()).write(start.attempt, std::move(state), start.earlier, observer);
  };
  bool committing = false;
  const auto commit_all = [&](const std::vector<Value>& receipts) {
    committing = true;
    return Value(commit(start.attempt, step, receipts, of_all, observer).name);
  };
  try {
    team.agree(write_share, commit_all, observer);
  } catch (...) {
    if (team.rank() == 0 && !committing) abort(start.attempt);
    throw;
  }
}

}  // namespace tensorkeep
