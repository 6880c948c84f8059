#include <array>
#include <set>

#include "tensorkeep/core/pattern.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/formats/locate.h"
#include "tensorkeep/io/paths.h"
#include "tensorkeep/runs/trainers/trainers.h"

namespace tensorkeep {
namespace {

using Series = std::map<std::string, std::vector<NumberedName>>;

bool is_average(std::string_view name) {
  static const Pattern kAverage(R"((?i)(^|[^a-z])(avg|ave|average[ds]?|mean|soup|swa)([^a-z]|$))");
  return kAverage.search(name) && !contains(name, "=");
}

/// A second name for one of the series, which the trainer keeps up to date.
bool is_alias(std::string_view name) {
  static const Pattern kAlias(R"((?i)(^|[^a-z])(best|last|latest|final)([^a-z]|$))");
  return kAlias.search(name).has_value();
}

bool is_lone(const Series::value_type& series) { return series.second.size() == 1; }

/// Whether a word in a series' name says that a number counts saves.
bool has_counter_word(std::string_view series) {
  static const Pattern kWord(
      R"((?i)(step|epoch|iter|iteration|update|batch|checkpoint|ckpt|snapshot|save|model|weight)s?[=_.-]*#|#epoch|(^|[^a-z])(e|ep|it)[=_.-]?#)");
  return kWord.search(series).has_value();
}

/// "net_11.pth" may be what is left of a run. The numbers in "resnet50.pth" and "sd-v1-4.ckpt" name a model.
bool may_count(std::string_view series) {
  static const Pattern kApart(R"((?i)(^|[=_.-]|loss|acc)#(?![a-z]))");
  static const Pattern kModelName(R"((?i)(^|[^a-z])(v|patch)#[_.-]#)");
  return has_counter_word(series) || (kApart.search(series) && !kModelName.search(series));
}

/// The series with its whole numbers filled in: the same for two saves of one step that differ only in their scores.
std::string save_of(const NumberedName& name) {
  std::string save = name.series;
  for (const NumberedName::Number& number : name.numbers) {
    if (number.whole) save += text("/{}", number.value);
  }
  return save;
}

/// In "epoch3-lr0.01.pt" the rate may follow a schedule. It does if no epoch has two rates.
void join_scheduled_rates(Series& all) {
  static const Pattern kRate(R"((?i)#.*?(?<![a-z])(lr[=_.-]?\d+(?:\.\d+)?(?:e-\d+)?))");
  Series joined;
  std::map<std::string, std::set<std::string>> parts;
  for (const auto& [series, names] : all) {
    const auto rate = kRate.search(series);
    if (!rate) continue;
    for (NumberedName name : names) {
      name.series = replace_all(series, (*rate)[1], "lr#");
      name.variant = replace_all(name.variant, (*rate)[1], "");
      parts[name.series].insert(series);
      joined[name.series].push_back(std::move(name));
    }
  }
  for (auto& [series, names] : joined) {
    std::set<std::string> saves;
    if (!std::ranges::all_of(names, [&](const NumberedName& name) { return saves.insert(save_of(name)).second; }))
      continue;
    for (const std::string& part : parts[series]) all.erase(part);
    all[series] = std::move(names);
  }
}

/// Whether the order rests on dates such as "02-03-2025", which may give the day or the month first.
bool has_unclear_dates(const Series::value_type& series) {
  static const Pattern kYearLast(R"((?<!\d)(?<!\d[-_.])([0-3]\d)[-_.]([0-3]\d)[-_.](20\d\d)(?!\d))");
  static const Pattern kCounter(R"((?i)(epoch|step|iter)[a-z]*[=_.-]?#)");
  if (kCounter.search(series.first)) return false;
  std::array<std::set<std::string_view>, 3> fields;
  for (const NumberedName& name : series.second) {
    const auto date = kYearLast.search(name.name);
    if (!date) return false;
    for (std::size_t i = 0; i < fields.size(); ++i) fields[i].insert((*date)[i + 1]);
  }
  return std::ranges::count_if(fields, [](const auto& values) { return values.size() > 1; }) > 1;
}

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
    const bool by_recorded_step =
        listing_.trainer == kLightning || listing_.trainer == kFairseq || listing_.trainer == kIcefall;
    if (!named_by_user_) ignore_strays(by_recorded_step);
    // A folder may hold nothing but "best-epoch=3.ckpt" and its like.
    if (series_.empty()) series_ = std::move(numbered_aliases_);
    by_recorded_step ? require_one_variant() : choose_series();
    if (!ignored_.empty())
      listing_.notes.push_back(text("not of the run's series, and so ignored: {}", some_of(ignored_)));
    for (const auto& one : series_)
      std::ranges::move(entries_of(one.second, listing_.folder), std::back_inserter(listing_.entries));
    for (Entry& entry : listing_.entries) describe(entry);
    if (by_recorded_step) use_recorded_steps();
    std::ranges::sort(listing_.entries, {},
                      [](const Entry& entry) { return std::tie(entry.step, entry.time, entry.name); });
    settle_repeats();
    if (!by_recorded_step) note_newer_aliases();
    return std::move(listing_);
  }

 private:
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
                 return name.ends_with(".ckpt") && (contains(name, "=") || name == "last.ckpt");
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
    } else if (series_.contains("checkpoint_#")) {
      listing_.trainer = "Flax";
    } else if (any_name([](const std::string& name) {
                 return name.ends_with(".keras") || name.ends_with("h5") || name.ends_with(".hdf5");
               })) {
      listing_.trainer = "Keras";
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

  /// Leaves out files that were put beside the run, such as a pretrained "resnet50.pth".
  void ignore_strays(bool by_recorded_step) {
    const auto is_own = [&](const auto& one) { return is_trainers_own(one.first); };
    const auto is_variant = [](const auto& one) { return !one.second[0].variant.empty(); };
    const bool any_own = std::ranges::any_of(series_, is_own);
    const bool any_series = any_own || !std::ranges::all_of(series_, is_lone);
    const bool best_series = !std::ranges::all_of(numbered_aliases_, is_lone);
    // These are left for the user to choose between.
    const bool variants = std::ranges::count_if(series_, is_variant) > 1;
    ignore_if([&](const auto& one) {
      if (is_own(one)) return false;
      if (!is_lone(one)) return by_recorded_step && any_own && !may_count(one.first);
      if (any_series) return true;
      if (best_series) return !has_counter_word(one.first);
      return !may_count(one.first) && !(variants && is_variant(one));
    });
  }

  /// Lone files give way to a series. Two series need the user's word.
  void choose_series() {
    if (!std::ranges::all_of(series_, is_lone)) ignore_if(is_lone);
    if (series_.size() > 1) refuse_several_series();
    if (std::ranges::any_of(series_, has_unclear_dates)) {
      fail("{}: the order of dates such as that in {} is not clear\n  hint: rename them year, month, day",
           listing_.folder, series_.begin()->second[0].name);
    }
  }

  /// One training may write several series, but not for several folds or seeds.
  void require_one_variant() const {
    std::set<std::string> variants;
    for (const auto& one : series_) variants.insert(one.second[0].variant);
    variants.erase("");
    if (variants.size() > 1) refuse_several_series();
  }

  [[noreturn]] void refuse_several_series() const {
    std::vector<std::string> names;
    for (const auto& one : series_) names.push_back(one.first);
    fail("{}: holds several series of checkpoints: {}\n  hint: choose one by the start of its names, with --pattern",
         listing_.folder, some_of(names, 6));
  }

  void describe(Entry& entry) const {
    const FileInfo& info = infos_.at(entry.name);
    entry.time = info.modified;
    // Pruning must not break a link such as "last.ckpt".
    entry.pinned = linked_.contains(info.identity);
    if (listing_.trainer == kHuggingFace) {
      entry.marker = "trainer_state.json";
      entry.counts_steps = true;
      entry.time = fs_.stat(join_path(entry.path, entry.marker)).value_or(info).modified;
    }
    if (listing_.trainer == kFairseq && !entry.counts_steps && !contains(entry.name, "_")) entry.epoch = entry.step;
    if (listing_.trainer == kIcefall && entry.name.starts_with("checkpoint-")) entry.counts_steps = true;
  }

  /// Puts series that count epochs and series that count steps in one order, and adds an alias if it is a step of its
  /// own.
  void use_recorded_steps() {
    std::set<std::int64_t> steps;
    const auto read_step = [&](Entry& entry) {
      const auto checkpoint = open_entry(fs_, entry);
      if (!checkpoint || !checkpoint->step) return false;
      entry.step = *checkpoint->step;
      entry.counts_steps = true;
      if (listing_.trainer == kLightning && checkpoint->tree["epoch"].is(Value::Kind::kInt))
        entry.epoch = checkpoint->tree["epoch"].integer();
      return true;
    };
    for (Entry& entry : listing_.entries) {
      if (entry.counts_steps || read_step(entry)) steps.insert(entry.step);
    }
    for (const std::string& name : aliases_) {
      Entry alias{
          .name = name, .path = join_path(listing_.folder, name), .time = infos_.at(name).modified, .pinned = true};
      if (!listing_.find(name) && read_step(alias) && steps.insert(alias.step).second)
        listing_.entries.push_back(std::move(alias));
    }
    // One that does not open has no step to show for its epoch, and is most likely the one being written.
    for (Entry& entry : listing_.entries) {
      if (!entry.counts_steps && entry.state == State::kIncomplete && !steps.empty()) entry.step = *steps.rbegin() + 1;
    }
  }

  /// Where names hold only a score, time gives the order. Where a series has one save twice, the later whole one
  /// counts.
  void settle_repeats() {
    auto& entries = listing_.entries;
    const bool uncounted =
        series_.size() == 1 && std::ranges::none_of(series_.begin()->second[0].numbers, &NumberedName::Number::whole);
    for (std::size_t i = 0; uncounted && i < entries.size(); ++i) {
      if (!entries[i].counts_steps) entries[i].step = static_cast<std::int64_t>(i) + 1;
    }
    std::map<std::string, std::string> saves;
    for (const auto& one : series_) {
      for (const NumberedName& name : one.second) saves[name.name] = save_of(name);
    }
    for (std::size_t i = 1; i < entries.size(); ++i) {
      for (std::size_t j = i; j-- > 0;) {
        if (entries[j].step != entries[i].step) break;
        if (!entries[i].epoch) entries[i].epoch = entries[j].epoch;
        if (saves[entries[j].name] == saves[entries[i].name] && check(fs_, entries[i]))
          entries[j].state = State::kAbandoned;
      }
    }
  }

  /// "last.pt" or "model_final.pth" has no number to place it by, but may be further than all that have.
  void note_newer_aliases() {
    if (listing_.entries.empty()) return;
    static const Pattern kNewest(R"((?i)(^|[^a-z])(last|latest|final)([^a-z]|$))");
    const Entry& newest = listing_.entries.back();
    for (const std::string& name : aliases_) {
      if (kNewest.search(name) && infos_.at(name).modified > newest.time && !listing_.find(name))
        listing_.notes.push_back(
            text("{} is newer than {}, but is not of the run's series, and so ignored", name, newest.name));
    }
  }

  FileSystem& fs_;
  Listing listing_;
  bool named_by_user_;
  Series series_;
  Series numbered_aliases_;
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
