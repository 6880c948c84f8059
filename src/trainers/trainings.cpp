#include "trainers/trainings.h"

#include "conventions/save_names.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"
#include "trainers/stored_values.h"

namespace tensorkeep {
namespace {

/// Archives and buckets keep times to the second.
constexpr double kTimeResolution = 1;
/// No copy is slower than this, in bytes a second, so a longer pause between two saves is not one within a copy.
constexpr double kSlowestCopy = 5e6;

/// The time of the last save that a save with a lower number was written after. `saves` are in the order of their
/// numbers.
std::optional<double> end_of_earlier_training(const std::vector<Entry*>& saves) {
  std::optional<double> end;
  double latest_so_far = saves.front()->time;
  for (const Entry* save : saves) {
    if (latest_so_far > save->time + kTimeResolution) end = std::max(end.value_or(save->time), save->time);
    latest_so_far = std::max(latest_so_far, save->time);
  }
  return end;
}

bool were_written_in_order(const std::vector<Entry*>& saves) {
  return saves.empty() || !end_of_earlier_training(saves);
}

/// As `rsync` and `aws s3 sync` write them: 1, 10, 11, 2, 3.
bool were_written_in_alphabetical_order(std::vector<Entry*> saves) {
  std::ranges::sort(saves, {}, &Entry::name);
  return were_written_in_order(saves);
}

std::uint64_t size_of_save(FileSystem& fs, const Entry& entry) {
  std::uint64_t size = 0;
  for (const SaveFile& file : survey(fs, entry).files) size += file.size;
  return size;
}

}  // namespace

void mark_leftovers(const std::vector<Entry*>& entries, std::string_view why, Listing& listing) {
  std::vector<std::string> names;
  for (Entry* entry : entries) {
    entry->state = State::kLeftover;
    names.push_back(entry->name);
  }
  if (!names.empty())
    listing.notes.push_back(text("ignored {}, {}: {}", count_of(names.size(), "leftover"), why, some_of(names)));
}

bool follow_tracker(const RunFolder& folder, Listing& listing) {
  constexpr std::uint64_t kLongestTracker = 4096;
  for (const std::string_view tracker : tracker_names()) {
    const std::string path = join_path(folder.path, tracker);
    const auto info = folder.has(tracker) ? folder.fs.stat(path) : std::nullopt;
    if (!info || info->is_directory || info->size > kLongestTracker) continue;
    const std::string latest(trim(folder.fs.read(path)));
    const auto named = std::ranges::find_if(listing.entries, [&](const Entry& entry) {
      return path_names(without_suffix(latest, "/"), entry.name) || entry.step == parse_int(latest);
    });
    if (named == listing.entries.end()) continue;
    named->spared = text("{} names it", quote(tracker));
    listing.training.numbers_count_time = {Evidence::kStated, text("{} names the latest of them", quote(tracker))};
    std::vector<Entry*> later;
    for (Entry& entry : listing.entries) {
      if (entry.step > named->step) later.push_back(&entry);
    }
    mark_leftovers(later, text("later than the one that {} names", quote(tracker)), listing);
    return true;
  }
  return false;
}

void separate_trainings_by_time(FileSystem& fs, Listing& listing) {
  std::vector<Entry*> saves;
  for (Entry& entry : listing.entries) {
    // A copy of the best may be made at any time.
    if (entry.usable() && entry.spared.empty()) saves.push_back(&entry);
  }
  const auto end = saves.empty() ? std::nullopt : end_of_earlier_training(saves);
  if (!end) return;
  std::vector<Entry*> earlier;
  std::vector<Entry*> later;
  for (Entry* save : saves) (save->time <= *end ? earlier : later).push_back(save);
  const Entry& first_later = *later.front();
  const std::string disagreement = text("{} was written after {}", first_later.name, earlier.back()->name);

  // One file in the middle may just have been touched, or fetched from a backup.
  const bool starts_again = later.size() > 1 || first_later.step < earlier.front()->step;
  const bool has_pause = first_later.time - *end > static_cast<double>(size_of_save(fs, first_later)) / kSlowestCopy;
  if (!starts_again || !has_pause || !were_written_in_order(earlier) || !were_written_in_order(later) ||
      were_written_in_alphabetical_order(saves)) {
    listing.training.doubt = disagreement;
    listing.notes.push_back(text("{}; going by the numbers, as in a folder that was copied", disagreement));
    return;
  }
  // Saves from before the point where it began again may be the new training's own, if it was resumed from one.
  const bool interleave = std::ranges::any_of(
      earlier, [&](const Entry* save) { return save->step > first_later.step && save->step < later.back()->step; });
  std::vector<Entry*> leftovers;
  for (Entry* save : earlier) {
    if (interleave || save->step > first_later.step) {
      leftovers.push_back(save);
    } else {
      save->spared = "may be of an earlier training";
    }
  }
  mark_leftovers(leftovers, text("from an earlier training, as {} (--one-training overrules that)", disagreement),
                 listing);
}

}  // namespace tensorkeep
