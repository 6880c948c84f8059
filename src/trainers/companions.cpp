#include "trainers/companions.h"

#include "conventions/save_names.h"
#include "io/paths.h"
#include "saves/survey.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

/// A bare "optimizer_8.pt" beside both "G_8.pt" and "D_8.pt" may be either's.
bool is_named_for(const RunFolder& folder, const std::string& state_series, const std::string& series) {
  const std::set<std::string> own_words = model_words_of(state_series);
  const std::set<std::string> model_words = model_words_of(series);
  if (own_words == model_words) return true;
  return std::ranges::includes(model_words, own_words) && folder.options.pattern.empty();
}

}  // namespace

std::optional<bool> hold_weights(FileSystem& fs, std::vector<Entry> files) {
  for (auto file = files.rbegin(); file != files.rend(); ++file) {
    if (const auto checkpoint = open_entry(fs, *file)) return holds_weights(*checkpoint);
  }
  return std::nullopt;
}

void add_state_files(const RunFolder& folder, const SeriesMap::value_type& series, std::vector<Entry>& entries) {
  if (entries.size() < 2) return;
  for (const auto& [state_series, names] : folder.state_series) {
    if (names[0].numbers.empty() || names[0].variant != series.second[0].variant) continue;
    if (!is_named_for(folder, state_series, series.first)) continue;
    const std::vector<Entry> files = entries_of(names, folder.path);
    std::map<std::int64_t, std::string> by_step;
    for (const Entry& file : files) by_step[file.step] = file.name;
    const bool keeps_pace = by_step.contains(entries.back().step) || by_step.contains((entries.end() - 2)->step);
    // "optimizer_0.pt" and "optimizer_1.pt" may as well be the two optimizers of a GAN.
    const bool may_count_optimizers = by_step.begin()->first == 0 && by_step.size() < 4 && !time_word_of(names);
    if (by_step.size() < names.size() || may_count_optimizers) continue;
    if (hold_weights(folder.fs, files).value_or(true)) continue;
    if (!keeps_pace) {
      const auto has_state = [&](const Entry& entry) { return by_step.contains(entry.step); };
      const auto last = std::ranges::find_if(entries.rbegin(), entries.rend(), has_state);
      if (last != entries.rend() && last->spared.empty())
        last->spared = text("{} may be its state", by_step[last->step]);
      continue;
    }
    for (Entry& entry : entries) {
      if (!by_step.contains(entry.step) || is_alias(entry.name)) continue;
      const std::string& name = by_step[entry.step];
      entry.companions.push_back(name);
      if (folder.companions.contains(name))
        std::ranges::copy(folder.companions.at(name), std::back_inserter(entry.companions));
    }
  }
}

}  // namespace tensorkeep
