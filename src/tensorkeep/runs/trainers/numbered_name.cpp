#include "tensorkeep/core/pattern.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/formats/locate.h"
#include "tensorkeep/io/paths.h"
#include "tensorkeep/runs/choose.h"
#include "tensorkeep/runs/trainers/trainers.h"

namespace tensorkeep {
namespace {

using Number = NumberedName::Number;

bool names_epoch(const Number& number) {
  static const Pattern kEpoch(R"((^|_)(epochs?|ep|e)$)");
  return number.whole && kEpoch.search(number.label);
}

bool names_step(const Number& number) {
  static const Pattern kStep(R"((^|_)(steps?|iters?|iteration|updates?|batch)$)");
  return number.whole && kStep.search(number.label);
}

}  // namespace

NumberedName::NumberedName(std::string file_name) : name(std::move(file_name)) {
  // Digits that are part of a metric's name are passed over. A dash is a sign only after another separator.
  static const Pattern kNumber(
      R"((?i)(?:(?<![a-z])(?:f1|top_?\d)|[a-z]\d+=)(*SKIP)(*F)|(?:(?<=[=_-])-)?\d+\.\d+(?:e-\d+)?(?!\.\d)|(?<![a-z])(?:nan|inf)(?![a-z])|(\d+)(epoch(?![=_-]?\d))?)");
  static const Pattern kLabel(R"([A-Za-z]\w*?(?=[=_. -]*$))");
  // Lightning adds a version to a name that is taken.
  static const Pattern kVersion(R"(-v\d+$)");
  const std::string extension = has_checkpoint_extension(name) ? extension_of(name) : "";
  std::string_view stem = std::string_view(name).substr(0, name.size() - extension.size());
  if (const auto version = extension == ".ckpt" ? kVersion.search(stem) : std::nullopt)
    stem.remove_suffix(version->front().size());
  std::size_t done = 0;
  for (const auto& found : kNumber.find_all(stem)) {
    const std::string_view before = stem.substr(done, found[0].data() - stem.data() - done);
    const auto label = kLabel.search(before);
    const bool whole = !found[1].empty();
    std::string word = found[2].empty() ? std::string(label ? label->front() : "") : "epoch";
    numbers.push_back(
        {whole ? lower(word) : std::move(word), parse_double(whole ? found[1] : found[0]).value_or(0), whole});
    series += text("{}#{}", before, found[2]);
    done += before.size() + found[0].size();
  }
  series += text("{}{}", stem.substr(done), extension);
}

std::vector<Entry> entries_of(const std::vector<NumberedName>& series, const std::string& folder) {
  const std::vector<Number>& sample = series.at(0).numbers;
  const auto varies = [&](std::size_t at) {
    return std::ranges::any_of(
        series, [&](const NumberedName& other) { return other.numbers.at(at).value != sample[at].value; });
  };
  // The counters are the whole numbers that change: in "resnet50-seed1-epoch7", only the last.
  std::vector<std::size_t> counters;
  for (std::size_t i = 0; i < sample.size(); ++i) {
    if (sample[i].whole && varies(i)) counters.push_back(i);
  }
  const bool any_varies = !counters.empty();
  std::optional<std::size_t> epoch;
  std::optional<std::size_t> step;
  for (std::size_t i = 0; i < sample.size(); ++i) {
    if (sample[i].whole && !any_varies) counters = {i};
    if (names_epoch(sample[i]) && (varies(i) || !epoch)) epoch = i;
    if (names_step(sample[i]) && (varies(i) || !step)) step = i;
  }
  const auto counts = [&](const std::optional<std::size_t>& at) { return at && (!any_varies || varies(*at)); };
  const bool counts_steps = counts(step);
  std::optional<std::size_t> order = counts_steps ? step : epoch;
  if (!counts(order) && !counters.empty()) order = counters.back();
  // "checkpoint_3_1500": the epoch, then the step.
  const bool pair = !counts_steps && counters.size() == 2 && (!epoch || epoch == counters[0]);
  if (pair) std::tie(epoch, order) = std::pair(counters[0], counters[1]);

  std::vector<Entry> entries;
  for (const NumberedName& one : series) {
    const auto whole_at = [&](std::size_t at) {
      return static_cast<std::int64_t>(std::min(one.numbers.at(at).value, 0x1p62));
    };
    Entry& entry = entries.emplace_back(Entry{.step = order ? whole_at(*order) : 0,
                                              .name = one.name,
                                              .path = join_path(folder, one.name),
                                              .counts_steps = counts_steps || pair});
    if (epoch && (epoch == order || entry.counts_steps)) entry.epoch = whole_at(*epoch);
    for (std::size_t i = 0; i < sample.size(); ++i) {
      const Number& number = one.numbers.at(i);
      const bool known = mode_from_name(number.label).has_value();
      if (number.whole || !(known || varies(i) || (series.size() == 1 && number.label.empty()))) continue;
      entry.metrics[number.label.empty() || (i == 0 && !known) ? std::string(kUnnamedMetric) : number.label] =
          number.value;
    }
  }
  return entries;
}

}  // namespace tensorkeep
