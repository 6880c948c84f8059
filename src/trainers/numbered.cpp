#include <set>

#include "core/pattern.h"
#include "formats/locate.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/layouts.h"
#include "trainers/series.h"

namespace tensorkeep {
namespace {

class NumberedLister {
 public:
  NumberedLister(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                 const RunOptions& options)
      : fs_(fs),
        listing_{.folder = folder, .trainer = "numbered checkpoints"},
        named_by_user_(!options.pattern.empty()) {
    const std::optional<Pattern> wanted =
        options.pattern.empty() ? std::nullopt : std::optional<Pattern>(options.pattern);
    for (const std::string& name : names) {
      if ((wanted && !wanted->match(name)) || !consider(name)) note_link(name);
    }
  }

  Listing list() {
    recognise_trainer();
    join_scheduled_rates(series_);
    if (!named_by_user_) ignore_strays();
    // A folder may hold nothing but "best-epoch=3.ckpt" and its like.
    if (series_.empty()) series_.swap(numbered_aliases_);
    steps_are_recorded() ? require_one_variant() : choose_series();
    if (!ignored_.empty())
      listing_.notes.push_back(text("not of the run's series, and so ignored: {}", some_of(ignored_)));
    for (const auto& one : series_)
      std::ranges::move(entries_of(one.second, listing_.folder), std::back_inserter(listing_.entries));
    for (Entry& entry : listing_.entries) describe(entry);
    if (steps_are_recorded()) use_recorded_steps();
    add_numbered_aliases();
    // Of the names of one save, the last is the one that is chosen.
    std::ranges::sort(listing_.entries, {}, [](const Entry& entry) {
      return std::tuple(entry.step, !is_alias(entry.name), entry.time, entry.name);
    });
    number_by_time();
    abandon_repeats();
    if (listing_.trainer == kHuggingFace) {
      mark_earlier_hugging_face_training(fs_, listing_);
    } else if (!listing_.entries.empty() && infos_.at(listing_.entries.back().name).is_directory) {
      mark_unfinished_folders(fs_, listing_);
    }
    add_other_aliases();
    return std::move(listing_);
  }

 private:
  /// These trainers write several series, by epoch and by step, and only the files say how they interleave.
  bool steps_are_recorded() const {
    return listing_.trainer == kLightning || listing_.trainer == kFairseq || listing_.trainer == kIcefall;
  }

  /// Returns whether the name has the look of a checkpoint.
  bool consider(const std::string& name) {
    static const Pattern kPartial(R"((?i)(^|[^a-z])(tmp|temp|partial|part|incomplete)([^a-z]|$)|-\d{5}-of-\d{5}\.)");
    static const Pattern kFolder(R"((?i)\d+$|.*(checkpoint|ckpt|model|step|epoch|iter|save|snapshot))");
    static const Pattern kBareFile(R"((?i).*(checkpoint|ckpt|model|weights|snapshot)[\w=-]*\d$)");
    if (kPartial.search(name) || (!named_by_user_ && (is_training_state(name) || is_average(name)))) return false;
    const bool by_extension = has_checkpoint_extension(name);
    if (!by_extension && !kFolder.match(name) && !named_by_user_) return false;
    const auto info = fs_.stat(join_path(listing_.folder, name));
    if (!info || (!by_extension && !info->is_directory && !kBareFile.match(name) && !named_by_user_)) return false;
    NumberedName numbered(name);
    infos_.emplace(name, *info);
    const bool unnumbered = numbered.numbers.empty() && (numbered.variant.empty() || info->is_link);
    if (unnumbered || (is_alias(name) && !named_by_user_)) {
      if (info->is_link) linked_.insert(info->identity);
      if (!info->is_link && is_alias(name)) aliases_.push_back(name);
      if (!info->is_link && !numbered.numbers.empty())
        numbered_aliases_[numbered.series].push_back(std::move(numbered));
    } else {
      series_[numbered.series].push_back(std::move(numbered));
    }
    return true;
  }

  /// A link of any name, such as "best", protects its target. Stores have no links.
  void note_link(const std::string& name) {
    if (is_url(listing_.folder)) return;
    const auto info = fs_.stat(join_path(listing_.folder, name));
    if (info && info->is_link) linked_.insert(info->identity);
  }

  void recognise_trainer() {
    const auto any_name = [&](const auto& test) {
      return std::ranges::any_of(infos_, [&](const auto& one) { return test(one.first); });
    };
    const auto trainer_folder = [&](const std::string& name) {
      const auto holds = [&](const char* file) {
        return fs_.exists(join_path(join_path(listing_.folder, name), file));
      };
      return name.starts_with("checkpoint-") &&
             (holds("trainer_state.json") || holds("training_args.bin") || holds("config.json"));
    };
    if (series_.contains("checkpoint-#") && any_name(trainer_folder)) {
      listing_.trainer = kHuggingFace;
      std::erase_if(series_, [](const auto& one) { return one.first != "checkpoint-#"; });
    } else if (any_name([](const std::string& name) {
                 return name.ends_with(".ckpt") &&
                        (contains(name, "=") || name == "last.ckpt" || name == "best-v1.ckpt");
               })) {
      listing_.trainer = kLightning;
      std::erase_if(series_, [](const auto& one) { return !one.first.ends_with(".ckpt"); });
    } else if (infos_.contains("checkpoint_last.pt") ||
               (series_.contains("checkpoint#.pt") && series_.contains("checkpoint_#_#.pt"))) {
      listing_.trainer = kFairseq;
    } else if (series_.contains("#epoch.pth")) {
      listing_.trainer = kEspnet;
    } else if (infos_.contains("best-valid-loss.pt") || infos_.contains("best-train-loss.pt") ||
               (series_.contains("epoch-#.pt") && series_.contains("checkpoint-#.pt"))) {
      listing_.trainer = kIcefall;
    } else if (any_name([](const std::string& name) { return name.starts_with("CKPT+"); })) {
      listing_.trainer = kSpeechBrain;
    } else if (series_.contains("checkpoint_#") && !infos_.at(series_.at("checkpoint_#")[0].name).is_directory) {
      listing_.trainer = "Flax";
    } else if (any_name([](const std::string& name) {
                 return name.ends_with(".keras") || name.ends_with("h5") || name.ends_with(".hdf5");
               })) {
      listing_.trainer = kKeras;
    }
  }

  template <typename Test>
  void ignore_if(const Test& test) {
    std::erase_if(series_, [&](const auto& one) {
      if (!test(one)) return false;
      for (const NumberedName& name : one.second) {
        ignored_.push_back(name.name);
        if (const FileInfo& info = infos_.at(name.name); info.is_link) linked_.insert(info.identity);
      }
      return true;
    });
  }

  bool is_trainers_own(const std::string& series) const {
    if (listing_.trainer == kLightning) return contains(series, "=#");
    if (listing_.trainer == kFairseq) return series == "checkpoint#.pt" || series == "checkpoint_#_#.pt";
    return listing_.trainer == kIcefall && (series == "epoch-#.pt" || series == "checkpoint-#.pt");
  }

  /// Whether a lone "fold1_epoch1.pt" has a series "fold0_epoch#.pt" beside it.
  bool has_other_variant(const SeriesMap::value_type& series) const {
    const auto plain = [](const auto& one) { return replace_all(one.first, one.second[0].variant, ""); };
    return !series.second[0].variant.empty() && std::ranges::any_of(series_, [&](const auto& other) {
      return !is_lone(other) && !other.second[0].variant.empty() && plain(other) == plain(series);
    });
  }

  /// Such as those of each epoch's sample pictures.
  bool are_folders_without_weights(const std::vector<NumberedName>& names) const {
    return std::ranges::all_of(names, [&](const NumberedName& one) {
      return infos_.at(one.name).is_directory && !holds_weights(fs_, join_path(listing_.folder, one.name));
    });
  }

  /// Leaves out files that were put beside the run, such as a pretrained "resnet50.pth".
  void ignore_strays() {
    ignore_if([&](const auto& one) { return !is_trainers_own(one.first) && names_models(fs_, listing_.folder, one); });
    if (series_.size() > 1) ignore_if([&](const auto& one) { return are_folders_without_weights(one.second); });
    const auto is_own = [&](const auto& one) { return is_trainers_own(one.first); };
    const auto is_variant = [](const auto& one) { return !one.second[0].variant.empty(); };
    const bool any_own = std::ranges::any_of(series_, is_own);
    const bool any_series = any_own || !std::ranges::all_of(series_, is_lone);
    const bool best_series = !std::ranges::all_of(numbered_aliases_, is_lone);
    // These are left for the user to choose between.
    const bool variants = std::ranges::count_if(series_, is_variant) > 1;
    ignore_if([&](const auto& one) {
      if (is_own(one)) return false;
      if (!is_lone(one)) return steps_are_recorded() && any_own && !may_count(one.first);
      if (any_series) return !has_other_variant(one);
      if (best_series) return !has_counter_word(one.first);
      return !may_count(one.first) && !(variants && is_variant(one));
    });
  }

  /// Lone files give way to a series. Two series need the user's word.
  void choose_series() {
    if (!std::ranges::all_of(series_, is_lone))
      ignore_if([&](const auto& one) { return is_lone(one) && !has_other_variant(one); });
    if (series_.size() > 1) refuse_several_series(listing_.folder, series_);
    for (const auto& one : series_) require_clear_order(listing_.folder, one);
  }

  /// One training may write several series, but not for several folds or seeds, nor for a model and its moving average.
  void require_one_variant() const {
    static const Pattern kMovingAverage(R"((?i)(?<![a-z])ema(?![a-z]|_\w+=))");
    std::set<std::string> variants;
    std::set<bool> averaged;
    for (const auto& one : series_) {
      variants.insert(one.second[0].variant);
      averaged.insert(kMovingAverage.search(one.first).has_value());
    }
    variants.erase("");
    if (variants.size() > 1 || averaged.size() > 1) refuse_several_series(listing_.folder, series_);
  }

  void describe(Entry& entry) const {
    const FileInfo& info = infos_.at(entry.name);
    entry.time = info.modified;
    // Pruning must not break a link such as "last.ckpt".
    entry.pinned = linked_.contains(info.identity);
    if (listing_.trainer == kHuggingFace) {
      entry.marker = "trainer_state.json";
      entry.counts = Counts::kSteps;
      entry.time = fs_.stat(join_path(entry.path, entry.marker)).value_or(info).modified;
    }
    if (listing_.trainer == kSpeechBrain) {
      // Its names are dates.
      entry.counts = Counts::kPlace;
      entry.epoch.reset();
      entry.step = &entry - listing_.entries.data() + 1;
    }
    if (listing_.trainer == kFairseq && entry.counts != Counts::kSteps && !contains(entry.name, "_"))
      entry.epoch = entry.step;
    if (listing_.trainer == kIcefall && entry.name.starts_with("checkpoint-")) entry.counts = Counts::kSteps;
  }

  /// Puts series that count epochs and series that count steps in one order.
  void use_recorded_steps() {
    std::optional<std::int64_t> furthest;
    for (Entry& entry : listing_.entries) {
      if (entry.counts == Counts::kSteps || take_recorded_step(fs_, entry)) {
        furthest = std::max(furthest.value_or(entry.step), entry.step);
      } else if (entry.usable() && series_.size() > 1 && !is_trainers_own(NumberedName(entry.name).series)) {
        // Not written by this trainer, so "G_100" and "D_100" need not be one save.
        refuse_several_series(listing_.folder, series_);
      }
    }
    // One that does not open has no step to show for its epoch, and is most likely the one being written.
    for (Entry& entry : listing_.entries) {
      if (entry.counts != Counts::kSteps && entry.state == State::kIncomplete && furthest) entry.step = *furthest + 1;
    }
  }

  /// "best_epoch3.pt" has its place among "epoch1.pt" and "epoch5.pt" by its name.
  void add_numbered_aliases() {
    if (series_.size() != 1 || steps_are_recorded() || listing_.trainer == kHuggingFace) return;
    const NumberedName& sample = series_.begin()->second[0];
    const Entry newest = listing_.entries.back();
    if (newest.counts == Counts::kPlace ||
        (newest.epoch && newest.counts != Counts::kSteps && newest.epoch != newest.step))
      return;
    for (const auto& [series, names] : numbered_aliases_) {
      if (names[0].variant != sample.variant || !count_alike(names[0], sample)) continue;
      for (Entry& entry : entries_of(names, listing_.folder)) {
        describe(entry);
        entry.pinned = true;
        const bool stale = entry.step > newest.step && entry.time < newest.time;
        if (!stale && entry.counts == newest.counts) listing_.entries.push_back(std::move(entry));
      }
    }
  }

  void add_other_aliases() {
    std::vector<Entry> aliases;
    for (const std::string& name : aliases_) {
      if (listing_.find(name) && !numbered_aliases_.contains(NumberedName(name).series)) continue;
      aliases.push_back(
          {.name = name, .path = join_path(listing_.folder, name), .time = infos_.at(name).modified, .pinned = true});
    }
    place_aliases(fs_, std::move(aliases), steps_are_recorded(), listing_);
  }

  /// Where names hold only a score, time gives the order.
  void number_by_time() {
    if (series_.size() != 1 || std::ranges::any_of(series_.begin()->second[0].numbers, &NumberedName::Number::whole))
      return;
    std::int64_t place = 0;
    for (Entry& entry : listing_.entries) {
      if (entry.counts != Counts::kSteps) entry.counts = Counts::kPlace;
      if (entry.counts == Counts::kPlace) entry.step = ++place;
    }
  }

  /// Where a series has one save twice, the later whole one counts.
  void abandon_repeats() {
    auto& entries = listing_.entries;
    std::map<std::string, std::string> saves;
    for (const auto& one : series_) {
      for (const NumberedName& name : one.second) saves[name.name] = save_of(name);
    }
    for (std::size_t i = 1; i < entries.size(); ++i) {
      for (std::size_t j = i; j-- > 0;) {
        if (entries[j].step != entries[i].step) break;
        if (!entries[i].epoch) entries[i].epoch = entries[j].epoch;
        if (saves.contains(entries[i].name) && saves.contains(entries[j].name) &&
            saves[entries[j].name] == saves[entries[i].name] && check(fs_, entries[i]))
          entries[j].state = State::kAbandoned;
      }
    }
  }

  FileSystem& fs_;
  Listing listing_;
  bool named_by_user_;
  SeriesMap series_;
  SeriesMap numbered_aliases_;
  std::vector<std::string> aliases_;
  std::vector<std::string> ignored_;
  std::map<std::string, FileInfo> infos_;
  std::set<std::string> linked_;
};

}  // namespace

Listing list_numbered(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                      const RunOptions& options) {
  return NumberedLister(fs, folder, names, options).list();
}

}  // namespace tensorkeep
