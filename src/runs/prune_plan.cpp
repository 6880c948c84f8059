#include "runs/prune_plan.h"

#include <set>

#include "io/paths.h"
#include "runs/links.h"
#include "runs/list.h"
#include "runs/step_states.h"
#include "saves/outline.h"
#include "saves/state_files.h"
#include "store/recovery.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

/// Decides what may go. The rules say what is wanted; then each save that they let go needs a later one, which has all
/// that it has, and which was read in full.
class PrunePlanner {
 public:
  PrunePlanner(const std::string& folder, const Retention& rules, const RunOptions& options, Examinations& examined,
               const Context& context)
      : folder_(folder), rules_(rules), options_(options), context_(context), fs_(*context.fs), examined_(examined) {}

  PrunePlan plan() {
    listing_ = list_run(fs_, folder_, options_, Detail::kScores);
    if (listing_.entries.empty())
      fail<NotFoundError>("{}: no checkpoints\n  hint: `tensorkeep info` says what it holds", folder_);
    if (listing_.has_damaged_records) {
      damaged(
          "{}: a record of its journal cannot be read, and may have been a pin or a score, so nothing is pruned\n  "
          "hint: `tensorkeep repair` mends the journal",
          listing_.folder);
    }
    for (Entry& entry : listing_.entries) check(fs_, entry);
    if (rules_.keep_best != 0 && rules_.prunes()) require_known_scores();
    read_newest_until_sound();
    apply_rules();
    keep_steps_whole();
    const Links links(fs_, folder_, listing_, Links::Reach::kEverywhere);
    keep_targets_of(links);
    if (!listing_.training.is_ours) {
      keep_what_is_not_superseded();
      keep_steps_whole();
    }
    if (rules_.keep_resumable) {
      choose_files_to_shed(links);
      note_state_that_stays();
    }
    if (!listing_.training.is_ours) require_no_guess();
    std::vector<Verdict> verdicts;
    for (std::size_t i = 0; i < reasons_.size(); ++i) {
      if (!listing_.entries[i].is_only_recorded())
        verdicts.push_back({listing_.entries[i], reasons_[i], shed_files_[i]});
    }
    return {std::move(listing_), std::move(verdicts)};
  }

 private:
  bool is_doomed(std::size_t i) const { return reasons_[i].empty() && !listing_.entries[i].is_only_recorded(); }

  /// A score that we can see but not read may be the one that says which checkpoint is best.
  void require_known_scores() const {
    if (!listing_.unreadable_logs.empty()) {
      fail(
          "the best checkpoint is not known, as a log cannot be read: {}\n  hint: mend it, name another with --log, or "
          "give --keep-best 0",
          listing_.unreadable_logs[0]);
    }
    const bool has_scores = !quality_metrics(listing_).empty();
    if (has_scores && (!rules_.criterion.metric.empty() || !listing_.unmatched.empty()))
      resolve(listing_, rules_.criterion);
  }

  /// Reads all of a save, once, and marks its entry with what was found. Returns whether it is whole.
  bool read_in_full(Entry& entry) {
    const auto [known, is_new] = examined_.try_emplace(entry.name);
    Examination& found = known->second;
    if (is_new) {
      found = examine(entry, context_);
      if (!found.damage.empty() && listing_.training.is_ours) report_damage(fs_, entry.path);
    }
    mark_findings(entry, found);
    if (entry.state != State::kIncomplete && !found.unreadable.empty()) entry.state = State::kUnreadable;
    return entry.state == State::kComplete;
  }

  /// Of one that has been read. Training cannot go on from an optimizer that holds NaN, whatever the weights are.
  bool is_sound(const Entry& entry) const {
    const auto found = examined_.find(entry.name);
    return found != examined_.end() && entry.state == State::kComplete && entry.finite &&
           !found->second.optimizer_has_nan;
  }

  void read_newest_until_sound() {
    for (auto entry = listing_.entries.rbegin(); entry != listing_.entries.rend(); ++entry) {
      if (entry->state != State::kComplete || !entry->finite || !read_in_full(*entry)) continue;
      if (!is_sound(*entry)) continue;
      newest_sound_ = listing_.entries.rend() - entry - 1;
      if (entry->spared.empty()) entry->spared = "the newest that is sound";
      return;
    }
  }

  /// Plans until each that is kept as the best has been read, and is whole.
  void apply_rules() {
    for (bool stands = false; !stands;) {
      RetentionPlan plan = plan_retention(listing_, rules_);
      std::vector<std::size_t> relied_on = rules_.prunes() ? plan.best : std::vector<std::size_t>();
      if (const auto kept = listing_.training.is_ours ? step_states_.keep_last_optimizer(listing_, plan) : std::nullopt;
          kept && listing_.entries[*kept].state == State::kComplete)
        relied_on.push_back(*kept);
      reasons_.clear();
      for (const char* reason : plan.reasons) reasons_.emplace_back(reason ? reason : "");
      plan_ = plan;
      stands = true;
      for (const std::size_t i : relied_on) {
        Entry& entry = listing_.entries[i];
        const bool was_finite = entry.finite;
        if (!read_in_full(entry) || entry.finite != was_finite) stands = false;
      }
    }
  }

  /// Files of one step are names or pieces of one save, so they stay or go together.
  void keep_steps_whole() {
    std::set<std::int64_t> kept;
    for (std::size_t i = 0; i < reasons_.size(); ++i) {
      if (!is_doomed(i) && listing_.entries[i].usable()) kept.insert(listing_.entries[i].step);
    }
    for (std::size_t i = 0; i < reasons_.size(); ++i) {
      if (is_doomed(i) && listing_.entries[i].usable() && kept.contains(listing_.entries[i].step))
        reasons_[i] = "of the same step as one that is kept";
    }
  }

  void keep_targets_of(const Links& links) {
    for (std::size_t i = 0; i < reasons_.size(); ++i) {
      if (const auto link = is_doomed(i) ? links.link_to(listing_.entries[i]) : std::nullopt)
        reasons_[i] = text("{} links to it", *link);
    }
  }

  struct Successor {
    Outline outline;
    /// Its files that could not be judged, without their numbers.
    std::set<std::string> unjudged;
  };

  void keep_what_is_not_superseded() {
    // A model may hold NaN on purpose, but then all its saves do.
    const bool any_is_sound =
        std::ranges::any_of(listing_.entries, [&](const Entry& entry) { return is_sound(entry); });
    // The later saves that stay and were read in full. The first is the newest.
    std::vector<Successor> successors;
    for (std::size_t i = reasons_.size(); i-- > 0;) {
      Entry& entry = listing_.entries[i];
      const bool was_read = examined_.contains(entry.name);
      if (entry.state != State::kComplete || (!is_doomed(i) && !was_read)) continue;
      const Save save = survey(fs_, entry);
      const Outline outline = outline_of(fs_, save);
      if (is_doomed(i)) reasons_[i] = why_not_superseded(save, outline, successors);
      if (is_doomed(i)) continue;
      // One with other weights than the newest may be of another training, whose saves are not ours to thin out.
      const bool is_of_series = successors.empty() || outline.models == successors[0].outline.models || was_read;
      if (!is_of_series || !read_in_full(entry) || (any_is_sound && !is_sound(entry))) continue;
      successors.push_back(as_successor(entry, outline));
    }
  }

  /// A save loses its training state only if a later one has all of that, and was read in full.
  void choose_files_to_shed(const Links& links) {
    if (!newest_sound_) return;
    const Entry& successor = listing_.entries[*newest_sound_];
    std::erase_if(plan_.to_shed, [&](std::size_t i) {
      const Entry& entry = listing_.entries[i];
      return i >= *newest_sound_ || entry.step == successor.step || entry.state != State::kComplete;
    });
    if (listing_.training.is_ours) {
      shed_files_ = step_states_.choose_to_shed(listing_, plan_, rules_.keep_resumable.value_or(1));
      return;
    }
    for (const std::size_t i : plan_.to_shed)
      shed_files_[i] = superseded_state_of(listing_.entries[i], successor, links);
  }

  void note_state_that_stays() {
    const auto staying = std::ranges::count_if(plan_.to_shed, [&](std::size_t i) { return shed_files_[i].empty(); });
    if (staying == 0) return;
    listing_.notes.push_back(
        text("nothing is taken from {}: a file goes only if it is known to hold training state and no weights, and a "
             "later checkpoint has the like",
             count_of(staying, "older checkpoint")));
  }

  std::vector<std::string> superseded_state_of(const Entry& entry, const Entry& later, const Links& links) {
    // Deleting inside a link would reach into a folder that is not the run's.
    if (fs_.is_link(entry.path)) return {};
    const Save save = survey(fs_, entry);
    std::vector<std::string> names = removable_state_files(fs_, save);
    const auto must_stay = [&](const std::string& name) {
      const bool is_behind_link = fs_.is_link(folder_of(save.path_of(name))) && contains(name, "/");
      return name == entry.marker || is_behind_link || links.link_to({.name = entry.name, .path = save.path_of(name)});
    };
    if (names.empty() || std::ranges::any_of(names, must_stay)) return {};
    const Successor successor = as_successor(later, outline_of(fs_, survey(fs_, later)));
    return why_not_superseded(save, outline_of(fs_, save), {successor}).empty() ? names : std::vector<std::string>();
  }

  /// Of one that has been read.
  Successor as_successor(const Entry& entry, const Outline& outline) {
    Successor successor{outline};
    for (const std::string& name : examined_[entry.name].unjudged_files)
      successor.unjudged.insert(without_numbers(name));
    return successor;
  }

  /// Empty if it is.
  std::string why_not_superseded(const Save& save, const Outline& outline,
                                 const std::vector<Successor>& successors) const {
    if (successors.empty()) return "no later save could be checked";
    std::string why = "its weights have other names or shapes than the newest's";
    for (const Successor& successor : successors) {
      if (successor.outline.models != outline.models) continue;
      std::optional<std::string> missing = outline.missing_from(successor.outline);
      for (const SaveFile& file : save.files) {
        const bool is_in_doubt =
            file.kind == FileKind::kState && successor.unjudged.contains(without_numbers(file.name));
        if (!missing && is_in_doubt && is_in_known_form(fs_, save, file)) missing = text("a readable {}", file.name);
      }
      if (!missing) return "";
      why = text("later saves lack {}", *missing);
    }
    return why;
  }

  void require_no_guess() {
    std::size_t doomed = 0;
    while (doomed < reasons_.size() && !is_doomed(doomed) && shed_files_[doomed].empty()) ++doomed;
    if (doomed == reasons_.size()) return;
    if (!listing_.training.doubt.empty()) {
      fail(
          "{}: it may hold two trainings, as {}\n  hint: if it is one, in a folder that was copied, give "
          "--one-training; if not, move the earlier training's saves away",
          listing_.folder, listing_.training.doubt);
    }
    if (!listing_.training.unexplained_number.empty()) {
      fail(
          "{}: the number at {} changes in its names too, and may tell trainings or models apart\n  hint: choose the "
          "saves of one training with --pattern and the start of their names",
          listing_.folder, quote(listing_.training.unexplained_number));
    }
    if (!listing_.training.numbers_count_time) {
      fail(
          "{}: nothing shows that the number in {} counts time, and not shards, folds or sizes\n  hint: if these are "
          "saves of one training, say so with --pattern and the start of their names",
          listing_.folder, quote(listing_.entries[doomed].name));
    }
  }

  const std::string& folder_;
  const Retention& rules_;
  const RunOptions& options_;
  const Context& context_;
  FileSystem& fs_;
  Listing listing_;
  /// For each entry, why it stays; empty if it goes.
  std::vector<std::string> reasons_;
  Examinations& examined_;
  std::optional<std::size_t> newest_sound_;
  RetentionPlan plan_;
  StepStates step_states_{fs_};
  std::map<std::size_t, std::vector<std::string>> shed_files_;
};

}  // namespace

PrunePlan plan_pruning(const std::string& folder, const Retention& rules, const RunOptions& options,
                       Examinations& examined, const Context& context) {
  return PrunePlanner(folder, rules, options, examined, context).plan();
}

}  // namespace tensorkeep
