#include "tasks/locate.h"

#include <cerrno>
#include <set>

#include "conventions/file_names.h"
#include "conventions/save_names.h"
#include "formats/claims.h"
#include "formats/step_names.h"
#include "io/paths.h"
#include "io/replace_in_turn.h"
#include "runs/list.h"
#include "saves/parts.h"
#include "saves/survey.h"
#include "store/ledger.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/runs/choose.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

using LocationKind = Location::Kind;

/// Whether a loader would take the folder itself for a model.
bool has_own_model(const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [](const std::string& name) {
    return (main_file_preference(name) && name != "manifest.json") || lists_modules(name) || as_rank_file(name);
  });
}

/// What else lies in a model's folder need not make sense as a run.
Listing list_if_clear(FileSystem& fs, const std::string& folder, const RunOptions& options) {
  try {
    return list_run(fs, folder, options, Detail::kCheckpoints);
  } catch (const IoError& error) {
    if (error.code() != EACCES) throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return {};
}

/// A lone "model_1.safetensors" is more likely a second model than a save.
bool is_plainly_run(const Listing& listing) {
  return listing.training.is_ours || listing.entries.size() > 1 ||
         (!listing.entries.empty() && plain_save_number(listing.entries[0].name));
}

std::vector<std::string> runs_inside(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names) {
  std::vector<std::string> runs;
  for (const std::string& name : names) {
    const std::string path = join_path(folder, name);
    if (name.starts_with('.') || has_checkpoint_extension(name) || !fs.is_directory(path)) continue;
    if (is_plainly_run(list_if_clear(fs, path, {}))) runs.push_back(name);
  }
  return runs;
}

/// "model_1/" and "model_2/" may be saves, or whole trainings.
bool entries_are_runs(FileSystem& fs, Listing& listing) {
  if (listing.training.trainer.evidence == Evidence::kStated) return false;
  return std::ranges::all_of(listing.entries.rbegin(), listing.entries.rend(), [&](const Entry& entry) {
    return fs.is_directory(entry.path) && !survey(fs, entry).inner_run.empty();
  });
}

/// The names in `folder` under which a run's saves lie.
std::set<std::string> names_of_saves(const std::string& folder, const Listing& listing) {
  std::set<std::string> names;
  const std::size_t start = join_path(folder, "x").size() - 1;
  for (const Entry& entry : listing.entries) {
    names.emplace(split(std::string_view(entry.path).substr(std::min(start, entry.path.size())), '/')[0]);
    if (listing.folder == folder) names.insert(entry.companions.begin(), entry.companions.end());
  }
  return names;
}

/// Where a model folder's old files are, if a replacement of them was interrupted.
std::optional<std::string> folder_set_aside(FileSystem& fs, const std::string& folder, std::vector<std::string> names) {
  for (const Aside& aside : asides_among(folder, names)) {
    std::erase(names, aside.main_file);
    if (has_own_model({aside.main_file}) && !has_own_model(names) && is_in_force(fs, aside)) return aside.path;
  }
  return std::nullopt;
}

/// The same for a file or a prefix.
std::optional<std::string> file_set_aside(FileSystem& fs, const std::string& path) {
  const auto main = main_file_of(fs, path);
  if (main && fs.stat(*main).value_or(FileInfo()).size > 0) return std::nullopt;
  for (const Aside& aside : asides_among(folder_of(path), fs.list(folder_of(path)))) {
    std::string old = join_path(aside.path, base_name(path));
    if (is_in_force(fs, aside) && main_file_of(fs, old)) return old;
  }
  return std::nullopt;
}

Location locate_folder(FileSystem& fs, const std::string& path, const std::vector<std::string>& names,
                       const RunOptions& options) {
  Location found{.kind = LocationKind::kSave, .path = path};
  if (parse_attempt(base_name(path))) {
    found.save = survey(fs, path);
    return found;
  }
  // In "step_7/", "encoder_7.pt" and "decoder_7.pt" are no series.
  if (plain_save_number(base_name(path)) && options.pattern.empty()) {
    found.save = survey(fs, path);
    if (found.save->inner_run.empty() && !found.save->parts.empty()) return found;
    found.save.reset();
  }
  const bool has_model = has_own_model(names);
  found.listing = has_model ? list_if_clear(fs, path, options) : list_run(fs, path, options, Detail::kCheckpoints);
  if (has_model ? is_plainly_run(found.listing) : !found.listing.entries.empty()) {
    found.kind = LocationKind::kRun;
    if (has_model) found.save = survey_beside_run(fs, path, names_of_saves(path, found.listing));
    if (found.save && found.save->parts.empty()) found.save.reset();
    if (found.save || !entries_are_runs(fs, found.listing)) return found;
    for (const Entry& entry : found.listing.entries) found.runs.push_back(entry.name);
  } else if (!has_model && std::ranges::none_of(names, marks_save)) {
    found.runs = runs_inside(fs, path, names);
  }
  if (found.runs.empty()) {
    found.save = survey(fs, path);
  } else {
    found.kind = LocationKind::kSweep;
  }
  return found;
}

/// Once its files are open, a step can be read though its trainer prunes it.
std::optional<Save> open_unless_pruned(FileSystem& fs, const Entry& entry) {
  try {
    Save save = survey(fs, entry);
    for (Part& part : save.parts) part.headers = std::make_shared<const Checkpoint>(open_part(fs, save, part));
    return save;
  } catch (const Error&) {
    if (was_pruned_meanwhile(fs, entry)) return std::nullopt;
  }
  // Whoever opens it gets the error.
  return survey(fs, entry);
}

/// Nothing if there is no whole save. Throws if a live run prunes faster than its steps can be opened.
std::optional<Save> open_newest(Listing& listing, const Context& context) {
  FileSystem& fs = *context.fs;
  if (!listing.training.is_ours) {
    // Checking a save reads the headers that opening it needs.
    const auto last = std::ranges::find_if(listing.entries.rbegin(), listing.entries.rend(), &Entry::usable);
    std::optional<Save> opened = last == listing.entries.rend() ? std::nullopt : open_all_of_entry(fs, *last);
    const std::vector<Entry> newest = choose_last(listing, 1, context);
    if (newest.empty()) return std::nullopt;
    return opened ? std::move(opened) : survey(fs, newest[0]);
  }
  for (int tries = 0; tries < kMostTriesOnLiveRun; ++tries) {
    const std::vector<Entry> newest = choose_last(listing, 1, context);
    if (newest.empty()) return std::nullopt;
    if (std::optional<Save> save = open_unless_pruned(fs, newest[0])) return save;
    listing = list_run(fs, listing.folder, {}, Detail::kCheckpoints);
  }
  fail("{}: its steps are pruned faster than they can be opened", listing.folder);
}

Save newest_save(Listing& listing, const std::string& path, const Context& context) {
  for (const std::string& note : listing.notes) context.note(note);
  if (std::optional<Save> save = open_newest(listing, context)) {
    const auto entry = std::ranges::find(listing.entries, save->path, &Entry::path);
    if (listing.entries.size() > 1 && entry != listing.entries.end())
      context.note(text("opening {}, the newest checkpoint of {}", printable(entry->name), path));
    return *std::move(save);
  }
  for (auto entry = listing.entries.rbegin(); entry != listing.entries.rend(); ++entry) {
    if (entry->state == State::kIncomplete) throw DamagedError(entry->problem);
  }
  fail("{}: the folder holds no checkpoint", path);
}

}  // namespace

Location locate(const std::string& path, const Context& context, const RunOptions& options) {
  FileSystem& fs = *context.fs;
  const auto locate_old = [&](const std::string& aside) {
    context.note(text("{}: its replacement has not finished, so opening the old files, in {}", path, aside));
    return locate(aside, context, options);
  };
  const std::optional<FileInfo> info = fs.stat(path);
  if (!info || !info->is_directory) {
    if (base_name(path) == options.state_file && is_tensorflow_state_file(fs, path))
      return locate(folder_of(path), context, options);
    if (const auto aside = info && info->size > 0 ? std::nullopt : file_set_aside(fs, path)) return locate_old(*aside);
    return {.kind = LocationKind::kFile, .path = path, .save = survey(fs, path)};
  }
  if (is_own_run(fs, path))
    return {.kind = LocationKind::kRun, .path = path, .listing = list_run(fs, path, options, Detail::kCheckpoints)};
  const std::vector<std::string> names = fs.list(path);
  if (const auto aside = folder_set_aside(fs, path, names)) return locate_old(*aside);
  return locate_folder(fs, path, names, options);
}

std::vector<std::string> runs_of_sweep(FileSystem& fs, const std::string& path, const RunOptions& options) {
  if (!fs.is_directory(path) || is_own_run(fs, path)) return {};
  const std::vector<std::string> names = fs.list(path);
  // That spares most runs from being listed twice.
  if (std::ranges::any_of(names, [](const std::string& name) { return plain_save_number(name).has_value(); }))
    return {};
  return locate_folder(fs, path, names, options).runs;
}

Save save_at(Location location, const Context& context) {
  if (location.kind == LocationKind::kSweep) {
    fail("{}: holds {}: {}\n  hint: name one of them", location.path,
         location.runs.size() == 1 ? "a run" : "several runs", some_of(location.runs, 6));
  }
  if (!location.save) return newest_save(location.listing, location.path, context);
  Save& save = *location.save;
  if (location.kind == LocationKind::kRun)
    context.note(text("opening {}, not one of the checkpoints beside it", save.path_of(save.parts[0].file)));
  if (save.parts.empty()) fail("{}: the folder holds no checkpoint", location.path);
  return std::move(save);
}

}  // namespace tensorkeep
