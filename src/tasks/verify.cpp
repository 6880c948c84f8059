#include <utility>

#include "io/paths.h"
#include "runs/annotations.h"
#include "runs/list.h"
#include "saves/examine.h"
#include "saves/parts.h"
#include "store/recovery.h"
#include "tasks/locate.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/runs/watcher.h"
#include "tensorkeep/tasks/inspect.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

struct Judgement {
  Examination found;
  bool is_unfinished = false;
  bool is_missing = false;

  std::string_view status() const {
    if (is_missing) return "missing";
    if (!found.damage.empty()) return is_unfinished ? "unfinished" : "damaged";
    if (!found.empty.empty()) return "empty weights";
    if (!found.not_finite.empty()) return "not finite";
    return found.unreadable.empty() ? "ok" : "not checked";
  }

  Value to_value(const std::string& path) const {
    const Value problems = Value::list();
    for (const auto* lines : {&found.damage, &found.empty, &found.not_finite, &found.unreadable}) {
      for (const std::string& line : *lines) problems.push_back(first_line_of(line));
    }
    return Value::map({{"path", path},
                       {"ok", problems.items().empty()},
                       {"status", status()},
                       {"files", found.files},
                       {"tensors", found.tensors},
                       {"bytes", found.bytes},
                       {"problems", problems},
                       {"warnings", Value::list_of(found.warnings)},
                       {"unchecked", Value::list_of(found.unchecked)},
                       {"unjudged_files", Value::list_of(found.unjudged_files)}});
  }
};

Judgement judge_entry(Entry& entry, const std::string& part, const Context& context) {
  if (entry.usable() || entry.state == State::kAbandoned) entry.state = State::kUnchecked;
  check(*context.fs, entry);
  if (entry.unfinished) return {.found = {.damage = {entry.problem}}, .is_unfinished = true};
  return {examine(entry, context, part)};
}

/// Nothing if the trainer has removed it meanwhile.
std::optional<Judgement> judge_unless_pruned(Entry entry, const Listing& listing, const std::string& part,
                                             const Context& context) {
  if (entry.state == State::kMissing) return Judgement{.found = {.damage = {entry.problem}}, .is_missing = true};
  Entry judged = entry;
  Judgement judgement;
  std::exception_ptr failure;
  try {
    judgement = judge_entry(judged, part, context);
  } catch (const IoError&) {
    failure = std::current_exception();
  }
  const bool is_in_doubt = failure || !judgement.found.damage.empty() || !judgement.found.unreadable.empty();
  if (is_in_doubt && was_pruned_meanwhile(*context.fs, entry)) {
    // It may have lost only its training state.
    if (!listing.training.is_ours || !std::exchange(entry.resumable, false)) return std::nullopt;
    return judge_unless_pruned(entry, listing, part, context);
  }
  if (failure) std::rethrow_exception(failure);
  if (listing.training.is_ours && !judgement.found.damage.empty()) {
    judgement.is_unfinished = false;
    if (!entry.was_found_damaged) report_damage(*context.fs, entry.path);
  } else if (entry.was_found_damaged && judgement.found.unreadable.empty()) {
    report_verdict(*context.fs, entry.path, true);
  }
  return judgement;
}

/// Adds a report on each of a run's saves to `checkpoints`.
void judge_run(Listing& listing, const std::string& part, const Value& checkpoints, const Context& context) {
  std::unique_ptr<Lease> lease;
  for (int tries = 0; tries < kMostTriesOnLiveRun; ++tries) {
    std::size_t pruned = 0;
    for (const Entry& entry : listing.entries) {
      if (entry.is_only_recorded() || entry.state == State::kLeftover) continue;
      if (const auto judgement = judge_unless_pruned(entry, listing, part, context)) {
        checkpoints.push_back(judgement->to_value(entry.path));
        checkpoints.items().back().add("step", entry.step);
      } else {
        ++pruned;
      }
    }
    if (pruned == 0 || !checkpoints.items().empty()) return;
    // The trainer is faster than we are, so its newest step is held while it is read.
    listing = list_run(*context.fs, listing.folder, {}, Detail::kCheckpoints);
    if (listing.training.is_ours && !listing.entries.empty())
      lease = std::make_unique<Lease>(context.fs, listing.entries.back(), WatchOptions().lease_seconds);
  }
}

}  // namespace

Value verify_part(const std::string& path, const std::string& part, const Context& context) {
  const Value checkpoints = Value::list();
  const Value problems = Value::list();
  Location location;
  try {
    location = locate(path, context);
  } catch (const DamagedError& error) {
    checkpoints.push_back(Judgement{.found = {.damage = {error.what()}}}.to_value(path));
  }
  const bool is_whole_run = location.kind == Location::Kind::kRun;
  if (location.kind == Location::Kind::kSweep || (location.save && location.save->parts.empty()))
    save_at(location, context);
  if (location.save && (!is_whole_run || part.empty() || location.save->find_part(part))) {
    const Judgement judgement{examine(only_part(*location.save, part), context)};
    // Where nothing at all could be checked, there is no report to give.
    if (!is_whole_run && judgement.status() == "not checked") throw Error(judgement.found.unreadable[0]);
    if (!judgement.found.damage.empty() && location.save->is_folder) report_damage(*context.fs, location.save->path);
    checkpoints.push_back(judgement.to_value(path));
  }
  Listing listing = is_whole_run ? std::move(location.listing) : Listing();
  for (const std::string& note : listing.notes) {
    if (std::ranges::count(listing.losses, note) == 0) context.note(note);
  }
  for (const std::string& loss : listing.losses) problems.push_back(replace_all(loss, "\n  hint: ", "; "));
  judge_run(listing, part, checkpoints, context);
  for (const std::string& name : part.empty() ? listing.other_models : std::vector<std::string>()) {
    Entry other{.name = name, .path = join_path(listing.folder, name)};
    checkpoints.push_back(judge_entry(other, part, context).to_value(other.path));
  }
  if (checkpoints.items().empty() && listing.losses.empty()) fail<NotFoundError>("{}: no checkpoints", path);
  for (const Value& one : checkpoints.items()) {
    for (const Value& problem : one["problems"].items()) problems.push_back(problem);
  }
  return Value::map({{"ok", problems.items().empty()},
                     {"path", path},
                     {"run", is_whole_run},
                     {"problems", problems},
                     {"checkpoints", checkpoints}});
}

Value verify(const std::string& path, const Context& context) { return verify_part(path, "", context); }

}  // namespace tensorkeep
