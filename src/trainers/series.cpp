#include "trainers/series.h"

#include <array>
#include <set>

#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/trainers.h"

namespace tensorkeep {
namespace {

/// Whether the order rests on dates such as "02-03-2025", which may give the day or the month first.
bool has_unclear_dates(const SeriesMap::value_type& series) {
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

/// The sizes in which well-known networks are published, counts of parameters, and torchvision's checksums.
bool is_published_name(const NumberedName& name) {
  static const Pattern kPublished(R"((?ix) \D*? (?:
      res(?:net|next|nest) [_-]? (?:18|34|50|101|152) | densenet [_-]? (?:121|161|169|201) | vgg [_-]? (?:11|13|16|19)
    | (?:vit|deit) [_-]? [a-z]+ [_-]? (?:14|16|32) | efficientnet [_-]? b\d | (?:yolo|net|inception) [_-]? v\d+
    | [_-] \d+ (?:\.\d)? [bm] (?![a-z]) ) \D* (?:\.h5)? $
    | .* - (?=\d*[a-f]) [\da-f]{8} \.pth $)");
  return kPublished.match(name.name).has_value();
}

/// Nothing if it does not open.
std::optional<std::map<std::string, Shape>> model_shapes(FileSystem& fs, Entry entry) {
  const auto checkpoint = open_entry(fs, entry);
  if (!checkpoint) return std::nullopt;
  std::map<std::string, Shape> shapes;
  for (const Tensor& tensor : checkpoint->tensors) {
    if (tensor.role == Role::kModel) shapes[tensor.name] = tensor.shape;
  }
  return shapes;
}

bool hold_different_models(FileSystem& fs, const Entry& a, const Entry& b) {
  const auto size_of_file = [&](const Entry& entry) { return fs.stat(entry.path).value_or(FileInfo()).size; };
  if (size_of_file(a) == size_of_file(b)) return false;
  const auto first = model_shapes(fs, a);
  const auto second = model_shapes(fs, b);
  return first && second && first != second;
}

}  // namespace

bool is_average(std::string_view name) {
  // "mean_teacher" is a method, and "mean_iou_0.71" a score.
  static const Pattern kAverage(
      R"((?i)(^|[^a-z])(avg|ave|average[ds]?|mean|soup|swa)(?![_-]teacher|[_-][a-z_]+-?\d+\.\d)([^a-z]|$))");
  return kAverage.search(name) && !contains(name, "=");
}

bool is_alias(std::string_view name) {
  static const Pattern kAlias(R"((?i)(^|[^a-z])(best|last|latest|final)([^a-z]|$))");
  return kAlias.search(name).has_value();
}

bool is_best_alias(std::string_view name) {
  static const Pattern kBest(R"((?i)(^|[^a-z])best([^a-z]|$))");
  return kBest.search(name).has_value();
}

bool has_counter_word(std::string_view series) {
  static const Pattern kWord(
      R"((?i)(step|epoch|iter|iteration|update|batch|checkpoint|ckpt|snapshot|save|model|weight)s?[=_.-]*#|#epoch|(^|[^a-z])(e|ep|it)[=_.-]?#)");
  return kWord.search(series).has_value();
}

bool may_count(std::string_view series) {
  static const Pattern kApart(R"((?i)(^|[=_.-]|loss|acc)#(?![a-z]))");
  static const Pattern kModelName(R"((?i)(^|[^a-z])(v|patch)#[_.-]#)");
  return has_counter_word(series) || (kApart.search(series) && !kModelName.search(series));
}

bool names_models(FileSystem& fs, const std::string& folder, const SeriesMap::value_type& series) {
  // "model_256.pt" may give a width, so only these words settle it.
  static const Pattern kProgress(R"((?i)step|epoch|iter|update|checkpoint|snapshot|ckpt[=_.-]*#)");
  if (kProgress.search(series.first)) return false;
  std::vector<Entry> entries = entries_of(series.second, folder);
  if (std::ranges::all_of(series.second, is_published_name)) {
    const auto checkpoint = open_entry(fs, entries.back());
    const std::int64_t number = entries.back().step;
    // A file that records the number is that save, whatever its name suggests. Epochs may count from 0.
    const auto is_number = [&](const Value& count) { return count == Value(number) || count == Value(number - 1); };
    return !checkpoint || (checkpoint->step != number && !is_number(checkpoint->tree["epoch"]));
  }
  // One training keeps its shapes, but may have changed them once.
  const std::size_t count = entries.size();
  return count >= 2 && hold_different_models(fs, entries[count - 1], entries[count - 2]) &&
         (count == 2 || hold_different_models(fs, entries[count - 2], entries[count - 3]));
}

std::string save_of(const NumberedName& name) {
  std::string save = name.series;
  for (const NumberedName::Number& number : name.numbers) {
    if (number.whole) save += text("/{}", number.value);
  }
  return save;
}

void join_scheduled_rates(SeriesMap& all) {
  static const Pattern kRate(R"((?i)#.*?(?<![a-z])(lr[=_.-]?\d+(?:\.\d+)?(?:e-\d+)?))");
  SeriesMap joined;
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

void refuse_several_series(const std::string& folder, const SeriesMap& all) {
  std::vector<std::string> names;
  names.reserve(all.size());
  for (const auto& one : all) names.push_back(one.first);
  fail("{}: holds several series of checkpoints: {}\n  hint: choose one by the start of its names, with --pattern",
       folder, some_of(names, 6));
}

void require_clear_order(const std::string& folder, const SeriesMap::value_type& series) {
  if (has_unclear_dates(series)) {
    fail("{}: the order of dates such as that in {} is not clear\n  hint: rename them year, month, day", folder,
         series.second[0].name);
  }
  if (mixes_trainings(series.second)) {
    fail(
        "{}: holds several trainings, as the count starts again between {} and {}\n  hint: choose one by the start of "
        "its names, with --pattern",
        folder, series.second.front().name, series.second.back().name);
  }
}

}  // namespace tensorkeep
