#include "runs/list.h"

#include <cerrno>

#include "conventions/file_names.h"
#include "conventions/save_names.h"
#include "core/pattern.h"
#include "formats/claims.h"
#include "formats/step_names.h"
#include "io/paths.h"
#include "runs/annotations.h"
#include "store/recovery.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/runs/watcher.h"
#include "trainers/check.h"
#include "trainers/logs/scores.h"

namespace tensorkeep {
namespace {

/// The journal says what the checkpoints of our own run are, so a pattern has nothing to choose there.
void require_pattern_to_take_all(const Listing& own, const std::string& pattern) {
  const Pattern wanted(pattern);
  const auto is_taken = [&](const Entry& entry) { return wanted.match(entry.name).has_value(); };
  if (std::ranges::all_of(own.entries, is_taken)) return;
  fail(
      "{}: it is a run of tensorkeep's own, whose steps --pattern cannot choose among or replace\n  hint: leave it "
      "out; name other files one by one, or keep them in a folder of their own",
      own.folder);
}

Listing list_one_folder(FileSystem& fs, const std::string& folder, const std::string& given_folder,
                        const RunOptions& options, Detail detail) {
  if (is_own_run(fs, folder)) {
    Listing own = list_own_run(fs, folder);
    if (!options.pattern.empty()) require_pattern_to_take_all(own, options.pattern);
    return own;
  }
  Listing listing = list_other_trainer(fs, folder, given_folder, options, detail);
  apply_annotations(fs, listing);
  return listing;
}

/// Copies such as "best.pt", and a lone file, are no series.
std::size_t length_of_series(const Listing& listing) {
  return std::ranges::count_if(listing.entries, [](const Entry& entry) { return !is_alias(entry.name); });
}

Listing list_here_or_below(FileSystem& fs, const std::string& folder, const std::string& given_folder,
                           const RunOptions& options, Detail detail);

/// The subfolder that holds the saves, such as "checkpoints" or "lightning_logs".
std::optional<std::string> folder_of_saves(FileSystem& fs, const std::string& folder, const RunOptions& options) {
  std::vector<std::string> found;
  const std::vector<std::string> names = fs.list(folder);
  std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
    return (names_folder_of_saves(name) || names_logger_folder(name)) && fs.is_directory(join_path(folder, name));
  });
  // A logger of Lightning's may be given any name.
  if (found.empty() && names.size() == 1 && !contains(names[0], ".") &&
      fs.is_directory(join_path(join_path(folder, names[0]), "version_0")))
    found = names;
  if (std::ranges::count(found, "checkpoints") > 0) found = {"checkpoints"};
  // Lightning starts a version for every test, and for every training that fails at once.
  const auto is_empty = [&](const std::string& name) {
    const std::string path = join_path(folder, name);
    return list_here_or_below(fs, path, path, options, Detail::kCheckpoints).entries.empty();
  };
  if (found.size() > 1) std::erase_if(found, is_empty);
  if (found.size() > 1) fail("{}: holds several runs: {}\n  hint: name one of them", folder, some_of(found, 6));
  return found.empty() ? std::nullopt : std::optional(join_path(folder, found[0]));
}

Listing list_here_or_below(FileSystem& fs, const std::string& folder, const std::string& given_folder,
                           const RunOptions& options, Detail detail) {
  Listing here = list_one_folder(fs, folder, given_folder, options, detail);
  const bool is_stated = here.training.trainer.evidence == Evidence::kStated;
  if (here.training.is_ours || is_stated) return here;
  // Predictions are dumped epoch by epoch too.
  const bool may_be_data = !here.entries.empty() && is_array_data(here.entries.back().name);
  if (length_of_series(here) > 1 && !may_be_data) return here;
  const auto subfolder = folder_of_saves(fs, folder, options);
  if (!subfolder) return here;
  Listing below = list_here_or_below(fs, *subfolder, given_folder, options, detail);
  if (here.entries.empty()) return below;
  if (length_of_series(below) < 2) return here;
  std::vector<std::string> names;
  names.reserve(here.entries.size());
  for (const Entry& entry : here.entries) names.push_back(entry.name);
  below.notes.push_back(text("took the saves in {}, and ignored {}", below.folder, some_of(names)));
  return below;
}

}  // namespace

bool was_pruned_meanwhile(FileSystem& fs, const Entry& entry) {
  if (parse_attempt(entry.name) && is_own_run(fs, folder_of(entry.path))) {
    Listing listing = list_own_run(fs, folder_of(entry.path));
    const Entry* current = listing.find(entry.name);
    return !current || current->state == State::kRemoved || (entry.resumable && !current->resumable);
  }
  // Another trainer deletes a folder file by file, and leaves no record.
  constexpr double kSecondsToDelete = 0.25;
  constexpr double kRecentSeconds = 2;
  const auto info = fs.stat(entry.path);
  const bool may_be_going = info && info->is_directory && now() - info->modified < kRecentSeconds;
  return poll(may_be_going ? kSecondsToDelete : 0, {},
              [&] { return !fs.exists(entry.path) && !main_file_of(fs, entry.path); });
}

bool names_entry(std::string_view message, const Entry& entry) {
  return contains(message, entry.name + ":") || contains(message, entry.name + "/");
}

bool check_entry(FileSystem& fs, const Listing& listing, Entry& entry, Need need) {
  if (!listing.training.is_ours || entry.state != State::kComplete) return check(fs, entry, need);
  std::string fault = "it was found damaged; once it is mended, `tensorkeep verify` records that";
  try {
    if (!entry.was_found_damaged) fault = why_not_whole(fs, entry);
  } catch (const IoError& error) {
    if (error.code() != EACCES && error.code() != EPERM) throw;
    entry.state = State::kUnreadable;
    entry.problem = error.what();
    return true;
  }
  // One that has just been pruned is left to the reader, who then chooses again.
  if (fault.empty() || was_pruned_meanwhile(fs, entry)) return true;
  entry.state = State::kIncomplete;
  entry.problem = contains(fault, entry.name) ? fault : text("{}: {}", entry.path, fault);
  return false;
}

Listing list_run(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail) {
  Listing listing = list_here_or_below(fs, folder, folder, options, detail);
  if (detail == Detail::kScores && !options.log.empty()) take_scores_from_named_log(fs, options, listing);
  return listing;
}

}  // namespace tensorkeep
