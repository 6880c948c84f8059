#include "trainers/logs/trackers.h"

#include <algorithm>
#include <filesystem>
#include <tuple>

#include "containers/sqlite.h"
#include "conventions/metrics.h"
#include "conventions/save_names.h"
#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using PathParts = std::vector<std::string>;

PathParts parts_of_path(std::string_view path) {
  const std::string slashed = replace_all(trim(path), "\\", "/");
  PathParts parts;
  for (const std::string_view part : split(slashed, '/')) {
    if (!part.empty() && part != "." && part != ".." && part != "file:") parts.emplace_back(part);
  }
  return parts;
}

PathParts whole_path_of(const std::string& folder) {
  if (is_url(folder)) return parts_of_path(folder);
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::absolute(folder, error).lexically_normal();
  return parts_of_path(error ? folder : whole.string());
}

/// How many parts at the end of a recorded path are those of `folder`; or 0 if that does not tell. Only the end is
/// compared, as the folder may have been moved. "/other/checkpoints" does not name "/mine/checkpoints".
std::size_t parts_in_common(const PathParts& recorded, const PathParts& folder) {
  const auto difference = std::mismatch(recorded.rbegin(), recorded.rend(), folder.rbegin(), folder.rend());
  const auto common = static_cast<std::size_t>(difference.first - recorded.rbegin());
  const bool only_the_usual_name = common == 1 && recorded.size() > 1 && names_folder_of_saves(folder.back());
  return only_the_usual_name ? 0 : common;
}

/// How surely a run's records tie it to the saves. 0 if they do not.
std::size_t strength_of_tie(const TrackedRun& run, const PathParts& saves) {
  constexpr std::size_t kShortestUniqueId = 8;
  // The saves lie among its artifacts, or in a folder that is named after it.
  if (run.id.size() >= kShortestUniqueId && std::ranges::count(saves, run.id) > 0) return saves.size() + 1;
  PathParts above = saves;
  if (!above.empty() && names_folder_of_saves(above.back())) above.pop_back();
  std::size_t strength = 0;
  for (const auto& setting : run.settings) {
    const PathParts recorded = parts_of_path(setting.second);
    strength = std::max({strength, parts_in_common(recorded, saves), parts_in_common(recorded, above)});
  }
  return strength;
}

/// The folder that a run says it saved to, if that is on no part of the way to the saves.
std::optional<std::string> other_folder_of(const TrackedRun& run, const PathParts& saves) {
  static const Pattern kOutputSetting(R"((^|_)(out|output|save|checkpoints?|ckpt|work)_?(dir|folder|path)$)");
  for (const auto& [name, value] : run.settings) {
    const PathParts recorded = parts_of_path(value);
    if (recorded.empty() || value == "None" || !kOutputSetting.search(in_words(name))) continue;
    if (std::ranges::count(saves, recorded.back()) == 0) return value;
  }
  return std::nullopt;
}

std::string choices_among(const std::vector<TrackedRun>& runs, const std::vector<std::size_t>& candidates) {
  constexpr std::size_t kChoicesShown = 6;
  std::vector<std::string> choices;
  for (std::size_t i = candidates.size() - std::min(candidates.size(), kChoicesShown); i < candidates.size(); ++i) {
    const TrackedRun& run = runs[candidates[i]];
    choices.push_back(text("--training {} ({})", candidates[i] + 1, printable(run.name.empty() ? run.id : run.name)));
  }
  return join(choices, " or ");
}

}  // namespace

bool may_name_folder(std::string_view setting) {
  static const Pattern kPlace(R"((dir|directory|dirpath|folder|path|root|(^|_)(out|output|save|checkpoints?|ckpt))$)");
  // A run that starts from another's save names that folder too.
  static const Pattern kInput(
      R"((^|_)(resume|load|init|pretrained|teacher|base|from|data|dataset|cache|input|name_or))");
  const std::string words = in_words(setting);
  return kPlace.search(words) && !kInput.search(words);
}

std::optional<std::vector<TrackedRun>> tracked_runs(FileSystem& fs, const std::string& path) {
  if (auto runs = wandb_runs(fs, path)) return runs;
  if (fs.is_directory(path)) return mlflow_runs_in_folder(fs, path);
  if (path.ends_with(".db") || is_sqlite(*fs.open(path))) return mlflow_runs_in_database(fs, path);
  return std::nullopt;
}

TrackedRun choose_tracked_run(std::vector<TrackedRun> runs, const RunChoice& choice) {
  std::ranges::sort(runs, {}, [](const TrackedRun& run) { return std::tie(run.started, run.id); });
  if (choice.training && runs.size() > 1) {
    if (*choice.training < 1 || *choice.training > std::ssize(runs))
      fail("{}: holds {} runs, so there is no training {}", choice.store, runs.size(), *choice.training);
    return runs[*choice.training - 1];
  }

  const PathParts saves = whole_path_of(choice.saves_folder);
  std::vector<std::size_t> candidates;
  std::size_t strongest = 0;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const std::size_t strength = strength_of_tie(runs[i], saves);
    if (strength > strongest) candidates.clear();
    strongest = std::max(strongest, strength);
    if (strength == strongest) candidates.push_back(i);
  }
  if (candidates.size() > 1) {
    fail("{}: holds {} runs that may have written {}; choose with {}", choice.store, candidates.size(),
         choice.saves_folder, choices_among(runs, candidates));
  }
  const TrackedRun& run = runs[candidates[0]];
  if (strongest > 0 || choice.origin == StoreOrigin::kNamed) return run;
  if (const auto other = other_folder_of(run, saves)) {
    fail("{}: its only run saved to {}; if that is {}, name it with --log", choice.store, quote(*other),
         choice.saves_folder);
  }
  if (choice.origin == StoreOrigin::kShared)
    fail("{}: its only run does not say that it wrote {}; if it did, name it with --log", choice.store,
         choice.saves_folder);
  return run;
}

}  // namespace tensorkeep
