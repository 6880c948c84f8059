#include "trainers/general_rule.h"

#include <set>

#include "conventions/metrics.h"
#include "conventions/save_names.h"
#include "facts/save.h"
#include "io/paths.h"
#include "saves/survey.h"
#include "tensorkeep/core/text.h"
#include "trainers/aliases.h"
#include "trainers/check.h"
#include "trainers/companions.h"
#include "trainers/series.h"
#include "trainers/stored_values.h"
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
    if (trainer_.files_record_steps()) {
      use_recorded_steps();
    } else {
      follow_steps_of_rotating_names();
    }
    add_numbered_aliases();
    // Of the names of one save, the last is the one that is chosen.
    std::ranges::sort(entries_, [](const Entry& first, const Entry& second) {
      if (first.step != second.step) return first.step < second.step;
      return std::tuple(!is_alias(first.name), first.time, first.name) <
             std::tuple(!is_alias(second.name), second.time, second.name);
    });
    number_by_time();
    if (series_.size() == 1) add_state_files(folder_, *series_.begin(), entries_);
    find_why_numbers_count_time();
    abandon_repeats();
    const bool is_tracked = follow_tracker(folder_, listing_);
    const bool records_agree = trainer_.separate_trainings(folder_.fs, listing_);
    if (!records_agree && !folder_.options.one_training) separate_trainings_by_time(folder_.fs, listing_);
    question_links_to_last(folder_, listing_);
    if (!is_tracked) mark_unfinished_newest(folder_.fs, listing_);
    add_other_aliases();
    note_newer_model_without_number();
    question_negated_scores();
  }

 private:
  std::vector<Entry> entries_from(const std::vector<NumberedName>& names) const {
    std::vector<Entry> entries = entries_of(names, folder_.path);
    for (Entry& entry : entries) add_file_facts(entry);
    return entries;
  }

  /// A folder's own time changes when a file is added, and stays when one is written again. Stores have no such time.
  double time_of_folder(const std::string& path) const {
    const std::string_view last = trainer_.file_written_last();
    if (const auto info = last.empty() ? std::nullopt : folder_.fs.stat(join_path(path, last))) return info->modified;
    return is_url(path) ? 0 : time_of_weights(folder_.fs, path);
  }

  void add_file_facts(Entry& entry) const {
    const FileInfo& info = folder_.infos.at(entry.name);
    entry.time = info.modified;
    const double written = info.is_directory ? time_of_folder(entry.path) : 0;
    if (written > 0) entry.time = written;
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
      const std::int64_t number = entry.step;
      if (entry.counts == Counts::kSteps || take_recorded_step(folder_.fs, entry)) {
        // "subject2.ckpt" records a step too.
        const bool is_counter = std::abs(number - entry.step) <= 1 || std::abs(number - entry.epoch.value_or(-2)) <= 1;
        const NumberedName name(entry.name);
        if (!is_counter && std::ranges::any_of(name.numbers, &NumberedName::Number::whole))
          numbers_are_recorded_ = false;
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
    if (furthest) set_averages_aside();
  }

  /// icefall's scripts load an average under a name such as "epoch-999.pt". It has no step, and is no save.
  void set_averages_aside() {
    std::erase_if(entries_, [&](Entry entry) {
      const auto checkpoint = entry.counts == Counts::kSteps ? std::nullopt : open_entry(folder_.fs, entry);
      if (!checkpoint || !checkpoint->metadata.contains(kAverageKey)) return false;
      listing_.other_models.push_back(entry.name);
      listing_.notes.push_back(text("{} is an average, and not one of the run's saves", quote(entry.name)));
      return true;
    });
  }

  /// "best_epoch3.pt" has its place among "epoch1.pt" and "epoch5.pt" by its name.
  void add_numbered_aliases() {
    if (series_.size() != 1 || trainer_.files_record_steps()) return;
    const NumberedName& sample = series_.begin()->second[0];
    const Entry newest = entries_.back();
    const bool counts_within_epochs = newest.epoch && newest.counts != Counts::kSteps && newest.epoch != newest.step;
    if (newest.counts == Counts::kPlace || counts_within_epochs) return;
    for (const auto& [series, names] : folder_.numbered_aliases) {
      if (series_.contains(series) || names[0].variant != sample.variant || !count_alike(names[0], sample)) continue;
      // A user's copy need not have the file that marks the trainer's saves.
      if (!newest.marker.empty() && trainer_.owns(series) != Trainer::Ownership::kOwn) continue;
      std::vector<Entry> aliases = entries_from(names);
      if (!newest.marker.empty()) trainer_.describe(folder_, aliases);
      for (Entry& entry : aliases) {
        const bool is_stale = entry.step > newest.step && entry.time < newest.time;
        const bool counts_alike = (entry.counts == Counts::kSteps) == (newest.counts == Counts::kSteps);
        if (!is_stale && counts_alike) entries_.push_back(std::move(entry));
      }
    }
  }

  void add_other_aliases() {
    std::vector<Entry> aliases;
    for (const std::string& name : folder_.aliases) {
      if (series_.contains(NumberedName(name).series) || trainer_.is_training_state(name)) continue;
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

  /// Some loops write "checkpoint_0.pt" to "checkpoint_2.pt" in turn. Then only the files know the order.
  void follow_steps_of_rotating_names() {
    constexpr std::int64_t kMostRotatingNames = 10;
    if (entries_.size() < 2 || entries_.back().counts != Counts::kUnknown || entries_.back().step > kMostRotatingNames)
      return;
    std::vector<Entry> by_step = entries_;
    for (Entry& entry : by_step) {
      const auto checkpoint = folder_.infos.at(entry.name).is_directory ? std::nullopt : open_entry(folder_.fs, entry);
      auto step = checkpoint ? stored_count(*checkpoint, "global_step") : std::nullopt;
      if (checkpoint && !step && !stored_count(*checkpoint, "epoch")) step = checkpoint->step;
      if (!step) return;
      entry.step = *step;
      entry.counts = Counts::kSteps;
    }
    if (std::ranges::is_sorted(by_step, {}, &Entry::step)) return;
    entries_ = std::move(by_step);
    listing_.training.doubt = "the steps that its files store are in another order than their numbers";
    listing_.notes.push_back(text("{}; going by the steps", listing_.training.doubt));
  }

  /// "lora.safetensors" is the end of "lora-000001.safetensors", but does not say so.
  void note_newer_model_without_number() {
    if (entries_.empty()) return;
    const Entry& newest = entries_.back();
    for (const auto& [name, info] : folder_.infos) {
      const bool is_namesake = newest.name.starts_with(without_suffix(name, extension_of(name))) && name != newest.name;
      if (!is_namesake || info.is_directory || info.is_link || is_alias(name) || !NumberedName(name).numbers.empty())
        continue;
      listing_.other_models.push_back(name);
      if (info.modified > newest.time)
        listing_.notes.push_back(
            text("{} is newer than {}, but is not of the run's series, and so ignored", name, newest.name));
    }
  }

  /// Ignite keeps the highest score, so its users negate a loss: "checkpoint_2_val_loss=-0.2.pt". A direction that goes
  /// against the metric's name makes the command ask.
  void question_negated_scores() {
    if (entries_.size() < 2 || entries_.back().metrics.size() != 1 || entries_.back().counts != Counts::kUnknown)
      return;
    const std::string metric = entries_.back().metrics.begin()->first;
    const auto is_negative = [&](const Entry& entry) {
      return !entry.metrics.contains(metric) || entry.metrics.at(metric) < 0;
    };
    if (trainer_.files_record_steps() || mode_from_name(metric) != Mode::kMin ||
        !std::ranges::all_of(entries_, is_negative))
      return;
    listing_.metric = metric;
    listing_.mode = Mode::kMax;
  }

  bool all_have_time_words() const {
    return std::ranges::all_of(series_, [](const auto& one) { return time_word_of(one.second).has_value(); });
  }

  void find_why_numbers_count_time() {
    std::optional<Reason>& reason = listing_.training.numbers_count_time;
    if (entries_.empty()) return;
    const bool is_stated = listing_.training.trainer.evidence == Evidence::kStated;
    for (const auto& one : series_) {
      const auto word = is_stated ? std::nullopt : unexplained_number_of(one.second);
      if (word) listing_.training.unexplained_number = word->empty() ? one.first : *word;
    }
    if (trainer_.files_record_steps() && !numbers_are_recorded_ && !all_have_time_words())
      listing_.training.unexplained_number = series_.begin()->first;
    if (is_stated) {
      reason = {Evidence::kStated, "that is how this trainer numbers its saves"};
    } else if (const auto word = time_word_of(series_.begin()->second); word && series_.size() == 1) {
      reason = {Evidence::kGuessed, text("the word {} stands beside them", quote(*word))};
    } else if (trainer_.files_record_steps() && (numbers_are_recorded_ || all_have_time_words()) &&
               std::ranges::all_of(entries_,
                                   [](const Entry& one) { return one.counts == Counts::kSteps || !one.usable(); })) {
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
      for (std::size_t earlier = later; earlier-- > 0;) {
        if (entries_[earlier].step != entries_[later].step) break;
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
  /// Whether the numbers in the names are the steps or epochs that the files record.
  bool numbers_are_recorded_ = true;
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
