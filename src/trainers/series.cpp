#include "trainers/series.h"

#include <set>

#include "conventions/file_names.h"
#include "conventions/save_names.h"
#include "io/paths.h"
#include "saves/survey.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

using NamedSeries = SeriesMap::value_type;
using Shapes = std::map<std::string, Shape>;

/// Nothing if it does not open.
std::optional<Shapes> model_shapes(FileSystem& fs, Entry entry) {
  const auto checkpoint = open_entry(fs, entry);
  if (!checkpoint) return std::nullopt;
  Shapes shapes;
  for (const Tensor& tensor : checkpoint->tensors) {
    if (tensor.role == Role::kModel) shapes[tensor.name] = tensor.shape;
  }
  return shapes;
}

bool share_no_name(const Shapes& first, const Shapes& second) {
  return std::ranges::none_of(first, [&](const auto& tensor) { return second.contains(tensor.first); });
}

/// In "epoch3-lr0.01.pt" the rate may follow a schedule. It does if no epoch has two rates.
void join_scheduled_rates(SeriesMap& all) {
  SeriesMap joined;
  std::map<std::string, std::set<std::string>> replaced;
  for (const auto& [series, names] : all) {
    const std::string_view rate = rate_after_counter(series);
    if (rate.empty()) continue;
    for (NumberedName name : names) {
      name.series = replace_all(series, rate, "lr#");
      name.variant = replace_all(name.variant, rate, "");
      replaced[name.series].insert(series);
      joined[name.series].push_back(std::move(name));
    }
  }
  for (auto& [series, names] : joined) {
    std::set<std::string> saves;
    for (const NumberedName& name : names) saves.insert(with_whole_numbers(name));
    if (saves.size() < names.size()) continue;
    for (const std::string& old : replaced[series]) all.erase(old);
    all[series] = std::move(names);
  }
}

class SeriesChooser {
 public:
  SeriesChooser(const Trainer& trainer, const RunFolder& folder)
      : trainer_(trainer), folder_(folder), series_(folder.series) {}

  SeriesMap choose(std::vector<std::string>& notes) {
    join_scheduled_rates(series_);
    ignore_foreign();
    if (folder_.options.pattern.empty()) ignore_strays();
    // A folder may hold nothing but "best-epoch=3.ckpt" and its like.
    if (series_.empty()) series_ = folder_.numbered_aliases;
    if (trainer_.files_record_steps()) {
      require_one_variant();
    } else {
      require_one_series();
    }
    if (!ignored_.empty()) notes.push_back(text("not of the run's series, and so ignored: {}", some_of(ignored_)));
    return std::move(series_);
  }

 private:
  bool is_own(const NamedSeries& series) const { return trainer_.owns(series.first) == Trainer::Ownership::kOwn; }

  /// The test sees all series as they were before any is dropped.
  template <typename Test>
  void ignore_if(const Test& test) {
    std::vector<std::string> dropped;
    for (const NamedSeries& series : series_) {
      if (!test(series)) continue;
      dropped.push_back(series.first);
      for (const NumberedName& name : series.second) ignored_.push_back(name.name);
    }
    for (const std::string& series : dropped) series_.erase(series);
  }

  /// One file that another trainer wrote, such as a pretrained model, must not displace a series of saves.
  void ignore_foreign() {
    const auto is_foreign = [&](const NamedSeries& series) {
      return trainer_.owns(series.first) == Trainer::Ownership::kForeign;
    };
    std::size_t own_saves = 0;
    bool has_rival = false;
    for (const NamedSeries& series : series_) {
      if (!is_foreign(series)) {
        own_saves += series.second.size();
      } else if (!is_lone(series) && time_word_of(series.second) && !are_folders_without_weights(series)) {
        has_rival = true;
      }
    }
    if (has_rival && own_saves < 2) refuse_several_series(folder_.path, series_);
    ignore_if(is_foreign);
  }

  /// Whether a lone "fold1_epoch1.pt" has a series "fold0_epoch#.pt" beside it.
  bool has_other_variant(const NamedSeries& series) const {
    const auto is_variant = [](const NamedSeries& one) { return !one.second[0].variant.empty(); };
    const auto plain = [](const NamedSeries& one) { return replace_all(one.first, one.second[0].variant, ""); };
    return is_variant(series) && std::ranges::any_of(series_, [&](const NamedSeries& other) {
             return !is_lone(other) && is_variant(other) && plain(other) == plain(series);
           });
  }

  /// Such as those of each epoch's sample pictures.
  bool are_folders_without_weights(const NamedSeries& series) const {
    return std::ranges::all_of(series.second, [&](const NumberedName& one) {
      return folder_.infos.at(one.name).is_directory &&
             !may_hold_weights(folder_.fs, join_path(folder_.path, one.name));
    });
  }

  bool holds_run(const NumberedName& one) const {
    return folder_.infos.at(one.name).is_directory &&
           !survey(folder_.fs, join_path(folder_.path, one.name)).inner_run.empty();
  }

  /// A file that records the number is that save, whatever its name suggests. Epochs may count from 0.
  bool records_its_number(Entry entry) const {
    const auto checkpoint = open_entry(folder_.fs, entry);
    if (!checkpoint) return false;
    const Value& epoch = checkpoint->tree["epoch"];
    return checkpoint->step == entry.step || epoch == Value(entry.step) || epoch == Value(entry.step - 1);
  }

  /// Whether the numbers tell models or shards apart, not saves: "resnet-18.pth" and "resnet-50.pth".
  bool numbers_name_models(const NamedSeries& series) const {
    const auto word = time_word_of(series.second);
    if (word && word != "checkpoint" && word != "ckpt") return false;
    const bool has_progress = has_progress_word(series.first);
    const std::vector<Entry> entries = entries_of(series.second, folder_.path);
    if (!has_progress && std::ranges::all_of(series.second, is_published_name, &NumberedName::name))
      return !records_its_number(entries.back());
    if (entries.size() < 2 || folder_.infos.at(entries.back().name).is_directory) return false;
    // "model_0001_2.pt" may be the first shard of the third epoch.
    if (entries.back().counts == Counts::kPlace && !has_progress) {
      const auto first = model_shapes(folder_.fs, entries.front());
      const auto last = model_shapes(folder_.fs, entries.back());
      if (first && last && share_no_name(*first, *last)) return true;
    }
    // One training keeps its shapes, but may have changed them once.
    std::optional<Shapes> later = model_shapes(folder_.fs, entries.back());
    for (std::size_t back = 2; back <= std::min<std::size_t>(entries.size(), 3); ++back) {
      std::optional<Shapes> earlier = model_shapes(folder_.fs, entries[entries.size() - back]);
      if (!later || !earlier || later == earlier || (has_progress && !share_no_name(*later, *earlier))) return false;
      later = std::move(earlier);
    }
    return true;
  }

  /// Leaves out files that were put beside the run, such as a pretrained "resnet50.pth".
  void ignore_strays() {
    ignore_if([&](const NamedSeries& one) { return !is_own(one) && numbers_name_models(one); });
    if (series_.size() > 1) ignore_if([&](const NamedSeries& one) { return are_folders_without_weights(one); });
    if (series_.size() > 1) ignore_if([&](const NamedSeries& one) { return is_lone(one) && holds_run(one.second[0]); });
    const auto is_variant = [](const NamedSeries& one) { return !one.second[0].variant.empty(); };
    const bool any_own = std::ranges::any_of(series_, [&](const NamedSeries& one) { return is_own(one); });
    const bool any_series = any_own || !std::ranges::all_of(series_, is_lone);
    const bool has_series_of_bests = !std::ranges::all_of(folder_.numbered_aliases, is_lone);
    // These are left for the user to choose between.
    const bool has_variants = std::ranges::count_if(series_, is_variant) > 1;
    ignore_if([&](const NamedSeries& one) {
      if (is_own(one)) return false;
      if (!is_lone(one)) return trainer_.files_record_steps() && any_own && !may_count(one.first);
      if (any_series) return !has_other_variant(one);
      if (has_series_of_bests) return !has_counter_word(one.first);
      return !may_count(one.first) && !(has_variants && is_variant(one));
    });
  }

  /// Lone files give way to a series. Two series need the user's word.
  void require_one_series() {
    if (!std::ranges::all_of(series_, is_lone))
      ignore_if([&](const NamedSeries& one) { return is_lone(one) && !is_own(one) && !has_other_variant(one); });
    if (series_.size() > 1) refuse_several_series(folder_.path, series_);
    for (const NamedSeries& one : series_) require_clear_order(one.second);
  }

  /// One training may write several series, but not for several folds or seeds, nor for a model and its moving average.
  void require_one_variant() const {
    std::set<std::string> variants;
    std::set<std::size_t> averaged;
    for (const NamedSeries& one : series_) {
      variants.insert(one.second[0].variant);
      averaged.insert(mentions_of_moving_average(one.first));
    }
    variants.erase("");
    if (variants.size() > 1 || averaged.size() > 1) refuse_several_series(folder_.path, series_);
  }

  void require_clear_order(const std::vector<NumberedName>& names) const {
    if (has_unclear_dates(names)) {
      fail("{}: the order of dates such as that in {} is not clear\n  hint: rename them year, month, day", folder_.path,
           names[0].name);
    }
    if (mixes_trainings(names)) {
      fail(
          "{}: holds several trainings, as the count starts again between {} and {}\n  hint: choose one by the start "
          "of its names, with --pattern",
          folder_.path, names.front().name, names.back().name);
    }
  }

  const Trainer& trainer_;
  const RunFolder& folder_;
  SeriesMap series_;
  std::vector<std::string> ignored_;
};

}  // namespace

SeriesMap choose_series(const Trainer& trainer, const RunFolder& folder, std::vector<std::string>& notes) {
  return SeriesChooser(trainer, folder).choose(notes);
}

void refuse_several_series(const std::string& folder, const SeriesMap& all) {
  std::vector<std::string> names;
  names.reserve(all.size());
  for (const auto& one : all) names.push_back(one.first);
  fail("{}: holds several series of checkpoints: {}\n  hint: choose one by the start of its names, with --pattern",
       folder, some_of(names, 6));
}

}  // namespace tensorkeep
