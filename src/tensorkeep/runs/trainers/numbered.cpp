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

class NumberedLister {
 public:
  NumberedLister(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                 const RunOptions& options)
      : fs_(fs), listing_{.folder = folder, .trainer = "numbered checkpoints"} {
    const std::optional<Pattern> wanted =
        options.pattern.empty() ? std::nullopt : std::optional<Pattern>(options.pattern);
    for (const std::string& name : names) {
      if (!wanted || wanted->match(name)) consider(name, wanted.has_value());
    }
  }

  Listing list() {
    recognise_trainer();
    // A folder may hold nothing but "best-epoch=3.ckpt" and its like.
    if (series_.empty()) series_ = std::move(numbered_aliases_);
    const bool by_recorded_step =
        listing_.trainer == kLightning || listing_.trainer == kFairseq || listing_.trainer == kIcefall;
    if (!by_recorded_step) choose_series();
    for (const auto& one : series_)
      std::ranges::move(entries_of(one.second, listing_.folder), std::back_inserter(listing_.entries));
    for (Entry& entry : listing_.entries) describe(entry);
    if (by_recorded_step) use_recorded_steps();
    std::ranges::sort(listing_.entries, {},
                      [](const Entry& entry) { return std::tie(entry.step, entry.time, entry.name); });
    settle_repeats();
    return std::move(listing_);
  }

 private:
  void consider(const std::string& name, bool named_by_user) {
    static const Pattern kPartial(R"((?i)(^|[^a-z])(tmp|temp|partial|part|incomplete)([^a-z]|$)|-\d{5}-of-\d{5}\.)");
    static const Pattern kFolder(R"((?i)\d+$|.*(checkpoint|ckpt|model|step|epoch|iter|save|snapshot))");
    static const Pattern kBareFile(R"((?i).*(checkpoint|ckpt|model|weights|snapshot)[\w=-]*\d$)");
    if (kPartial.search(name) || (!named_by_user && (is_training_state(name) || is_average(name)))) return;
    const bool by_extension = has_checkpoint_extension(name);
    if (!by_extension && !kFolder.match(name) && !named_by_user) return;
    const auto info = fs_.stat(join_path(listing_.folder, name));
    if (!info || (!by_extension && !info->is_directory && !kBareFile.match(name) && !named_by_user)) return;
    NumberedName numbered(name);
    infos_.emplace(name, *info);
    if (numbered.numbers.empty() || (is_alias(name) && !named_by_user)) {
      if (info->is_link) linked_.insert(info->identity);
      if (!info->is_link && is_alias(name)) aliases_.push_back(name);
      if (!info->is_link && !numbered.numbers.empty())
        numbered_aliases_[numbered.series].push_back(std::move(numbered));
    } else {
      series_[numbered.series].push_back(std::move(numbered));
    }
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

  /// Lone files, such as a pretrained "resnet50.pth", give way to a series. Two series need the user's word.
  void choose_series() {
    const auto is_lone = [](const auto& one) { return one.second.size() == 1; };
    if (!std::ranges::all_of(series_, is_lone)) {
      std::vector<std::string> ignored;
      for (const auto& one : series_) {
        if (is_lone(one)) ignored.push_back(one.second[0].name);
      }
      std::erase_if(series_, is_lone);
      if (!ignored.empty())
        listing_.notes.push_back(text("not of the run's series, and so ignored: {}", some_of(ignored)));
    }
    if (series_.size() <= 1) return;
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

  /// Where names hold only a score, time gives the order. Where two have one step, the later whole one counts.
  void settle_repeats() {
    auto& entries = listing_.entries;
    const bool uncounted =
        series_.size() == 1 && std::ranges::none_of(series_.begin()->second[0].numbers, &NumberedName::Number::whole);
    for (std::size_t i = 0; uncounted && i < entries.size(); ++i) {
      if (!entries[i].counts_steps) entries[i].step = static_cast<std::int64_t>(i) + 1;
    }
    for (std::size_t i = 1; i < entries.size(); ++i) {
      if (entries[i].step != entries[i - 1].step || !check(fs_, entries[i])) continue;
      entries[i - 1].state = State::kAbandoned;
      if (!entries[i].epoch) entries[i].epoch = entries[i - 1].epoch;
    }
  }

  FileSystem& fs_;
  Listing listing_;
  Series series_;
  Series numbered_aliases_;
  std::vector<std::string> aliases_;
  std::map<std::string, FileInfo> infos_;
  std::set<std::string> linked_;
};

}  // namespace

Listing list_numbered(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                      const RunOptions& options) {
  return NumberedLister(fs, folder, names, options).list();
}

}  // namespace tensorkeep
