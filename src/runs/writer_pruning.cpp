#include "runs/writer_pruning.h"

#include <cerrno>
#include <utility>

#include "runs/links.h"
#include "saves/examine.h"
#include "saves/survey.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

void note_undeleted(const Undeleted& failures, std::set<std::string>& to_retry, const Observer& observer) {
  for (const auto& [name, why] : failures) {
    if (to_retry.insert(name).second)
      observer.note(text("{} could not be cleared, and is tried again after each save: {}", name, why));
  }
}

}  // namespace

void WriterPruning::add(const std::string& name, const StepSummary& summary) {
  whole_steps_.insert(name);
  states_.remember(name, summary);
}

void WriterPruning::clear(const Findings& findings, const Observer& observer) {
  if (undeleted_states_.empty())
    note_undeleted(finish_shedding(fs_, ledger_, ledger_.last_shed()), undeleted_states_, observer);
  note_undeleted(delete_steps(fs_, ledger_.folder(), findings.remains), undeleted_steps_, observer);
  note_undeleted(delete_steps(fs_, ledger_.folder(), findings.unfinished), undeleted_steps_, observer);
}

/// The entry's own state, if it can stand in for others.
State WriterPruning::state_of(const Entry& entry) {
  if (entry.was_found_damaged) return State::kIncomplete;
  try {
    if (!whole_steps_.contains(entry.name) && !why_not_whole(fs_, entry).empty()) return State::kIncomplete;
    whole_steps_.insert(entry.name);
    if (ledger_.is_in_doubt(entry.name) && !verdicts_.contains(entry.name))
      verdicts_[entry.name] = examine(survey(fs_, entry.path), {{}, fs_.shared_from_this()}).damage.empty();
  } catch (const IoError& error) {
    // A bad sector is not read again after every save.
    if (error.code() == EIO && whole_steps_.contains(entry.name)) verdicts_[entry.name] = false;
    return State::kUnreadable;
  }
  return verdicts_.contains(entry.name) && !verdicts_[entry.name] ? State::kIncomplete : entry.state;
}

/// Steps that are missing or not whole take no place, so each is looked at before it displaces another.
std::pair<Listing, RetentionPlan> WriterPruning::plan_among(const std::vector<std::string>& folders) {
  Listing listing = ledger_.listing(false);
  for (Entry& entry : listing.entries) {
    if (!std::ranges::binary_search(folders, entry.name)) entry.state = State::kMissing;
  }
  const std::int64_t newest = std::max(retention_.keep_last.value_or(1), retention_.keep_resumable.value_or(1));
  while (true) {
    RetentionPlan plan = plan_retention(listing, retention_);
    std::vector<std::size_t> relied_on;
    for (std::size_t i = listing.entries.size(); i-- > 0 && std::ssize(relied_on) < newest;) {
      if (plan.reasons[i] && listing.entries[i].state == State::kComplete) relied_on.push_back(i);
    }
    relied_on.insert(relied_on.end(), plan.best.begin(), plan.best.end());
    if (const auto kept = states_.keep_last_optimizer(listing, plan)) relied_on.push_back(*kept);
    bool stands = true;
    for (const std::size_t i : relied_on) {
      Entry& entry = listing.entries[i];
      const State before = entry.state;
      entry.state = state_of(entry);
      if (entry.state != before) stands = false;
    }
    if (stands) return {std::move(listing), std::move(plan)};
  }
}

std::vector<std::string> WriterPruning::choose_to_remove(const std::vector<std::string>& folders) {
  if (ledger_.damaged_records() > 0) return {};
  const auto [listing, plan] = plan_among(folders);
  backlog_ = plan.awaiting_score;
  std::optional<Links> links;
  std::vector<std::string> names;
  for (std::size_t i = 0; i < plan.reasons.size(); ++i) {
    if (plan.reasons[i]) continue;
    if (!links) links.emplace(fs_, ledger_.folder(), listing, Links::Reach::kBesideSaves);
    if (!links->link_to(listing.entries[i])) names.push_back(listing.entries[i].name);
  }
  return names;
}

std::vector<std::string> WriterPruning::choose_to_shed(const std::vector<std::string>& folders) {
  if (ledger_.damaged_records() > 0 || !retention_.keep_resumable) return {};
  const auto [listing, plan] = plan_among(folders);
  std::vector<std::string> names;
  for (const auto& chosen : states_.choose_to_shed(listing, plan, retention_.keep_resumable.value_or(1)))
    names.push_back(listing.entries[chosen.first].name);
  return names;
}

void WriterPruning::prune(const Observer& observer) {
  const std::string& run = ledger_.folder();
  // `repair` may have taken a step back.
  std::erase_if(undeleted_steps_, [&](const std::string& name) {
    return ledger_.is_present(name) || delete_steps(fs_, run, {name}).empty();
  });
  std::erase_if(undeleted_states_, [&](const std::string& name) { return delete_states(fs_, run, {name}).empty(); });
  if (!retention_.prunes() && !retention_.keep_resumable) return;
  const std::vector<std::string> folders = fs_.list(run);
  note_undeleted(remove_steps(fs_, ledger_, token_, [&] { return choose_to_remove(folders); }), undeleted_steps_,
                 observer);
  note_undeleted(shed_steps(fs_, ledger_, token_, [&] { return choose_to_shed(folders); }), undeleted_states_,
                 observer);
  record_verdicts();
  note_obstacles(observer);
}

void WriterPruning::record_verdicts() {
  for (const bool are_sound : {true, false}) {
    std::vector<std::string> names;
    for (const auto& [name, is_sound] : verdicts_) {
      if (is_sound == are_sound) names.push_back(name);
    }
    ledger_.record_verdict(names, are_sound);
  }
  verdicts_.clear();
}

void WriterPruning::note_obstacles(const Observer& observer) {
  if (ledger_.damaged_records() > 0 && !std::exchange(has_noted_damage_, true)) {
    observer.note(text("{}: pruning waits until the journal is repaired\n  hint: run `tensorkeep repair --apply` on it",
                       ledger_.folder()));
  }
  if (backlog_ >= next_backlog_warning_) {
    observer.note(text("{}: {} are kept only because they have no score yet; is the evaluator running?",
                       ledger_.folder(), count_of(backlog_, "checkpoint")));
    next_backlog_warning_ = 2 * backlog_;
  }
}

}  // namespace tensorkeep
