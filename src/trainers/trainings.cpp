#include "trainers/trainings.h"

#include "conventions/save_names.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"
#include "trainers/stored_values.h"

namespace tensorkeep {
namespace {

/// No training starts again in less than this many seconds, so saves that follow one another faster are in no order.
constexpr double kShortestRestart = 1;
/// No copy is slower than this, in bytes a second, so a longer pause between two saves is not one within a copy.
constexpr double kSlowestCopy = 5e6;

struct TimedSave {
  Entry* entry;
  /// When the first of the saves was written that followed one another without a pause up to this one.
  double burst;
};
using TimedSaves = std::vector<TimedSave>;

/// In the order of their numbers. A copy of the best may be made at any time, and is left out.
TimedSaves timed_saves_of(Listing& listing) {
  TimedSaves saves;
  for (Entry& entry : listing.entries) {
    if (entry.usable() && !is_alias(entry.name)) saves.push_back({&entry, entry.time});
  }
  // A name that was taken already shows that the training did start again, however quickly.
  if (std::ranges::count(listing.entries, State::kAbandoned, &Entry::state) > 0) return saves;
  std::ranges::sort(saves, {}, &TimedSave::burst);
  for (std::size_t i = 1; i < saves.size(); ++i) {
    if (saves[i].entry->time - saves[i - 1].entry->time <= kShortestRestart) saves[i].burst = saves[i - 1].burst;
  }
  std::ranges::sort(saves, {}, &TimedSave::entry);
  return saves;
}

/// The last burst with a save that a save with a lower number was written after.
std::optional<double> end_of_earlier_training(const TimedSaves& saves) {
  std::optional<double> end;
  double latest_so_far = 0;
  for (const TimedSave& save : saves) {
    if (latest_so_far > save.burst) end = std::max(end.value_or(save.burst), save.burst);
    latest_so_far = std::max(latest_so_far, save.burst);
  }
  return end;
}

bool were_written_in_order(const TimedSaves& saves) { return std::ranges::is_sorted(saves, {}, &TimedSave::burst); }

/// As `rsync` and `aws s3 sync` write them: 1, 10, 11, 2, 3.
bool were_written_in_alphabetical_order(TimedSaves saves) {
  std::ranges::sort(saves, {}, [](const TimedSave& save) { return save.entry->name; });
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

void question_if_last_is_behind(const std::string& alias, std::int64_t step, double time, const Entry& newest,
                                Listing& listing) {
  // One that is plainly older than the newest save has merely not been written since.
  if (is_best_alias(alias) || step >= newest.step || time + kShortestRestart < newest.time) return;
  listing.training.doubt = text("{} is an earlier save than {}", alias, newest.name);
  listing.notes.push_back(text("{}; going by the numbers", listing.training.doubt));
}

void question_links_to_last(const RunFolder& folder, Listing& listing) {
  const auto newest = std::ranges::find_if(listing.entries.rbegin(), listing.entries.rend(), &Entry::usable);
  if (newest == listing.entries.rend()) return;
  for (const auto& [name, info] : folder.infos) {
    if (!info.is_link || !is_alias(name)) continue;
    const auto target = std::ranges::find(listing.entries, info.identity, [&](const Entry& entry) {
      return folder.infos.contains(entry.name) ? folder.infos.at(entry.name).identity : "";
    });
    // The link moves after a save is written, so it may be one behind.
    if (target != listing.entries.end() && newest.base() - target > 2)
      question_if_last_is_behind(name, target->step, target->time, *newest, listing);
  }
}

void separate_trainings_by_time(FileSystem& fs, Listing& listing) {
  const TimedSaves saves = timed_saves_of(listing);
  const auto end = end_of_earlier_training(saves);
  if (!end) return;
  TimedSaves earlier;
  TimedSaves later;
  std::ranges::partition_copy(saves, std::back_inserter(earlier), std::back_inserter(later),
                              [&](const TimedSave& save) { return save.burst <= *end; });
  const Entry& first_later = *later.front().entry;
  const Entry& last_earlier = *earlier.back().entry;
  const std::string disagreement = text("{} was written after {}", first_later.name, last_earlier.name);

  // One file alone may just have been touched, or fetched from a backup.
  const bool is_repeated = std::ranges::count(listing.entries, State::kAbandoned, &Entry::state) > 0;
  const bool contradicts_tracker = !last_earlier.spared.empty() && last_earlier.step > later.back().entry->step;
  const bool starts_again = (later.size() > 1 || is_repeated) && !contradicts_tracker;
  const double time_to_copy = static_cast<double>(size_of_save(fs, first_later)) / kSlowestCopy;
  const bool has_pause = first_later.time - last_earlier.time > time_to_copy;
  if (!starts_again || !has_pause || !were_written_in_order(earlier) || !were_written_in_order(later) ||
      were_written_in_alphabetical_order(saves)) {
    listing.training.doubt = disagreement;
    listing.notes.push_back(text("{}; going by the numbers, as in a folder that was copied", disagreement));
    return;
  }
  // Saves from before the point where it began again may be the new training's own, if it was resumed from one.
  const bool interleave = std::ranges::any_of(earlier, [&](const TimedSave& save) {
    return save.entry->step > first_later.step && save.entry->step < later.back().entry->step;
  });
  std::vector<Entry*> leftovers;
  for (const TimedSave& save : earlier) {
    if (interleave || save.entry->step >= first_later.step) {
      leftovers.push_back(save.entry);
    } else if (save.entry->spared.empty()) {
      save.entry->spared = "may be of an earlier training";
    }
  }
  mark_leftovers(leftovers, text("from an earlier training, as {} (--one-training overrules that)", disagreement),
                 listing);
}

}  // namespace tensorkeep
