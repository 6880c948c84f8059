#include "trainers/general_rule.h"

#include <set>

#include "conventions/save_names.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/aliases.h"
#include "trainers/check.h"
#include "trainers/series.h"
#include "trainers/trainings.h"

namespace tensorkeep {
namespace {

class GeneralLister {
 public:
  GeneralLister(const Trainer& trainer, const RunFolder& folder, Listing& listing)
      : trainer_(trainer),
        folder_(folder),
        listing_(listing),
        entries_(listing.entries),
        series_(choose_series(trainer, folder, listing.notes)) {}

  void list() {
    for (const auto& one : series_) std::ranges::move(entries_from(one.second), std::back_inserter(entries_));
    trainer_.describe(folder_, entries_);
    if (trainer_.files_record_steps()) use_recorded_steps();
    add_numbered_aliases();
    // Of the names of one save, the last is the one that is chosen.
    std::ranges::sort(entries_, {}, [](const Entry& entry) {
      return std::tuple(entry.step, !is_alias(entry.name), entry.time, entry.name);
    });
    number_by_time();
    add_state_files();
    find_why_numbers_count_time();
    abandon_repeats();
    const bool is_tracked = follow_tracker(folder_, listing_);
    const bool records_agree = trainer_.separate_trainings(folder_.fs, listing_);
    if (!is_tracked && !records_agree && !folder_.options.one_training)
      separate_trainings_by_time(folder_.fs, listing_);
    if (!is_tracked) mark_unfinished_newest(folder_.fs, listing_);
    add_other_aliases();
  }

 private:
  std::vector<Entry> entries_from(const std::vector<NumberedName>& names) const {
    std::vector<Entry> entries = entries_of(names, folder_.path);
    for (Entry& entry : entries) add_file_facts(entry);
    return entries;
  }

  void add_file_facts(Entry& entry) const {
    entry.time = folder_.infos.at(entry.name).modified;
    if (folder_.companions.contains(entry.name)) entry.companions = folder_.companions.at(entry.name);
    if (is_alias(entry.name) && folder_.options.pattern.empty() && !series_.contains(NumberedName(entry.name).series))
      entry.spared = "the trainer's own best or last";
    if (folder_.lacks.contains(entry.name)) mark_unfinished(entry, folder_.lacks.at(entry.name));
    if (const std::string marker = unfinished_marker_of(entry.name); folder_.has(marker))
      mark_unfinished(entry, text("{} marks it as unfinished", quote(marker)));
  }

  /// Puts series that count epochs and series that count steps in one order.
  void use_recorded_steps() {
    std::optional<std::int64_t> furthest;
    for (Entry& entry : entries_) {
      if (entry.counts == Counts::kSteps || take_recorded_step(folder_.fs, entry)) {
        furthest = std::max(furthest.value_or(entry.step), entry.step);
        continue;
      }
      // Not written by this trainer, so "G_100" and "D_100" need not be one save.
      const bool is_own = trainer_.owns(NumberedName(entry.name).series) == Trainer::Ownership::kOwn;
      if (entry.usable() && series_.size() > 1 && !is_own) refuse_several_series(folder_.path, series_);
    }
    // One that does not open has no step to show for its epoch, and is most likely the one being written.
    for (Entry& entry : entries_) {
      if (entry.counts != Counts::kSteps && entry.state == State::kIncomplete && furthest) entry.step = *furthest + 1;
    }
  }

  /// "best_epoch3.pt" has its place among "epoch1.pt" and "epoch5.pt" by its name.
  void add_numbered_aliases() {
    if (series_.size() != 1 || trainer_.files_record_steps()) return;
    const NumberedName& sample = series_.begin()->second[0];
    const Entry newest = entries_.back();
    const bool counts_within_epochs = newest.epoch && newest.counts != Counts::kSteps && newest.epoch != newest.step;
    if (newest.counts == Counts::kPlace || counts_within_epochs || !newest.marker.empty()) return;
    for (const auto& [series, names] : folder_.numbered_aliases) {
      if (series_.contains(series) || names[0].variant != sample.variant || !count_alike(names[0], sample)) continue;
      for (Entry& entry : entries_from(names)) {
        const bool is_stale = entry.step > newest.step && entry.time < newest.time;
        const bool counts_alike = (entry.counts == Counts::kSteps) == (newest.counts == Counts::kSteps);
        if (!is_stale && counts_alike) entries_.push_back(std::move(entry));
      }
    }
  }

  void add_other_aliases() {
    std::vector<Entry> aliases;
    for (const std::string& name : folder_.aliases) {
      if (series_.contains(NumberedName(name).series)) continue;
      Entry& alias = aliases.emplace_back(Entry{.name = name, .path = join_path(folder_.path, name)});
      add_file_facts(alias);
      alias.spared = "the trainer's own best or last";
    }
    place_aliases(folder_.fs, std::move(aliases), trainer_.files_record_steps(), listing_);
  }

  /// Where names hold only a score, time gives the order.
  void number_by_time() {
    if (series_.size() != 1 || std::ranges::any_of(series_.begin()->second[0].numbers, &NumberedName::Number::whole))
      return;
    std::int64_t place = 0;
    for (Entry& entry : entries_) {
      if (entry.counts == Counts::kSteps) continue;
      entry.counts = Counts::kPlace;
      entry.step = ++place;
    }
  }

  /// "optimizer_8.pt" belongs to "net_8.pt" if such files keep pace with the saves. A lone "optimizer_0.pt" and
  /// "optimizer_1.pt" may as well be the two optimizers of a GAN.
  void add_state_files() {
    if (series_.size() != 1 || entries_.size() < 2) return;
    for (const auto& [series, names] : folder_.state_series) {
      if (names[0].numbers.empty() || names[0].variant != series_.begin()->second[0].variant) continue;
      std::map<std::int64_t, std::string> by_step;
      for (const Entry& state : entries_of(names, folder_.path)) by_step[state.step] = state.name;
      const bool keeps_pace = by_step.contains(entries_.back().step) || by_step.contains((entries_.end() - 2)->step);
      const bool counts_from_zero = by_step.begin()->first == 0 && by_step.size() < 4;
      if (by_step.size() < names.size() || !keeps_pace || (counts_from_zero && !time_word_of(names))) continue;
      for (Entry& entry : entries_) {
        if (!by_step.contains(entry.step) || !entry.spared.empty()) continue;
        const std::string& name = by_step[entry.step];
        entry.companions.push_back(name);
        if (folder_.companions.contains(name))
          std::ranges::copy(folder_.companions.at(name), std::back_inserter(entry.companions));
      }
    }
  }

  void find_why_numbers_count_time() {
    std::optional<Reason>& reason = listing_.training.numbers_count_time;
    if (entries_.empty()) return;
    if (listing_.training.trainer.evidence == Evidence::kStated) {
      reason = {Evidence::kStated, "that is how this trainer numbers its saves"};
    } else if (const auto word = time_word_of(series_.begin()->second); word && series_.size() == 1) {
      reason = {Evidence::kGuessed, text("the word {} stands beside them", quote(*word))};
    } else if (trainer_.files_record_steps() && std::ranges::all_of(entries_, [](const Entry& one) {
                 return one.counts == Counts::kSteps || !one.usable();
               })) {
      reason = {Evidence::kChecked, "the files record their steps"};
    }
  }

  /// Where a series has one save twice, the later whole one counts. Where it has several files for step after step, as
  /// with "epoch1_width64.pt" and "epoch1_width128.pt", they are not copies.
  void abandon_repeats() {
    std::map<std::string, const NumberedName*> names;
    for (const auto& one : series_) {
      for (const NumberedName& name : one.second) names[name.name] = &name;
    }
    std::set<std::int64_t> steps_with_siblings;
    for (std::size_t later = 1; later < entries_.size(); ++later) {
      for (std::size_t earlier = later; earlier-- > 0 && entries_[earlier].step == entries_[later].step;) {
        if (!entries_[later].epoch) entries_[later].epoch = entries_[earlier].epoch;
        const NumberedName* first = names[entries_[earlier].name];
        const NumberedName* second = names[entries_[later].name];
        if (!first || !second || first->series != second->series) continue;
        if (with_whole_numbers(*first) != with_whole_numbers(*second)) {
          steps_with_siblings.insert(entries_[later].step);
        } else if (check(folder_.fs, entries_[later])) {
          entries_[earlier].state = State::kAbandoned;
          entries_[earlier].spared = "saved twice, perhaps by two trainings";
        }
      }
    }
    if (steps_with_siblings.size() < 2) return;
    fail(
        "{}: holds several series of checkpoints, as {} has several files for each step\n  hint: choose one with "
        "--pattern",
        folder_.path, quote(series_.begin()->first));
  }

  const Trainer& trainer_;
  const RunFolder& folder_;
  Listing& listing_;
  std::vector<Entry>& entries_;
  const SeriesMap series_;
};

/// Takes every folder that no trainer recognises.
class AnyTrainer final : public Trainer {
 public:
  std::string_view name() const override { return "numbered checkpoints"; }
  std::optional<Reason> recognise(const RunFolder& /*folder*/) const override {
    return Reason{Evidence::kGuessed, "no trainer that we know names its saves so"};
  }
};

}  // namespace

void list_by_general_rule(const Trainer& trainer, const RunFolder& folder, Listing& listing) {
  GeneralLister(trainer, folder, listing).list();
}

const Trainer& any_trainer() {
  static const AnyTrainer kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
