#include "trainers/aliases.h"

#include "conventions/file_names.h"
#include "conventions/numbered_name.h"
#include "conventions/save_names.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"
#include "trainers/stored_values.h"
#include "trainers/trainings.h"

namespace tensorkeep {
namespace {

/// How the numbers in a series' names follow from what its files record.
struct Numbering {
  std::string_view key;
  /// Names often count epochs from 1 where the files count them from 0.
  std::int64_t offset = 0;
  Counts counts = Counts::kUnknown;

  bool place(FileSystem& fs, Entry& alias) const {
    const auto checkpoint = open_entry(fs, alias);
    const auto count = checkpoint ? stored_count(*checkpoint, key) : std::nullopt;
    if (!count) return false;
    alias.step = *count + offset;
    alias.counts = counts;
    if (counts == Counts::kEpochs) alias.epoch = alias.step;
    return true;
  }
};

/// As the newest entry that opens shows it.
std::optional<Numbering> numbering_of(FileSystem& fs, std::vector<Entry>& entries) {
  for (auto entry = entries.rbegin(); entry != entries.rend() && entry->counts != Counts::kPlace; ++entry) {
    const bool has_number = !NumberedName(entry->name).numbers.empty();
    const auto checkpoint = !has_number || !entry->usable() ? std::nullopt : open_entry(fs, *entry);
    if (!checkpoint) continue;
    const auto counter = counter_near(*checkpoint, entry->step);
    if (!counter) break;
    return Numbering{counter->key, entry->step - counter->value, entry->counts};
  }
  return std::nullopt;
}

bool has_usable_step(const Listing& listing, std::int64_t step) {
  return std::ranges::any_of(listing.entries, [&](const Entry& entry) { return entry.step == step && entry.usable(); });
}

std::string lasting_name_of(const Listing& listing, std::int64_t step) {
  const auto is_that_save = [&](const Entry& entry) { return entry.step == step && entry.usable(); };
  return std::ranges::find_if(listing.entries.rbegin(), listing.entries.rend(), is_that_save)->name;
}

void place_by_recorded_step(FileSystem& fs, std::vector<Entry> aliases, Listing& listing) {
  for (Entry& alias : aliases) {
    if (!take_recorded_step(fs, alias)) continue;
    // A callback of Lightning's keeps a score only in its own files.
    const bool may_have_own_score = is_best_alias(alias.name) && alias.name.ends_with(".ckpt");
    if (may_have_own_score || !has_usable_step(listing, alias.step)) insert_alias(std::move(alias), listing);
  }
}

void place_in_series(FileSystem& fs, std::vector<Entry> aliases, Listing& listing) {
  const auto numbering = numbering_of(fs, listing.entries);
  const auto newest_usable = std::ranges::find_if(listing.entries.rbegin(), listing.entries.rend(), &Entry::usable);
  const Entry newest = newest_usable == listing.entries.rend() ? listing.entries.back() : *newest_usable;
  for (Entry& alias : aliases) {
    if (numbering && numbering->place(fs, alias)) {
      // One that is further but older is from an earlier training.
      const bool is_stale = alias.step > newest.step && alias.time < newest.time;
      if (is_stale) continue;
      question_if_last_is_behind(alias.name, alias.step, alias.time, newest, listing);
      if (!has_usable_step(listing, alias.step)) {
        insert_alias(std::move(alias), listing);
      } else if (alias.name == listing.best_copy) {
        listing.best_copy = lasting_name_of(listing, alias.step);
      }
    } else if (!is_best_alias(alias.name) && alias.time > newest.time) {
      listing.notes.push_back(
          text("{} is newer than {}, but is not of the run's series, and so ignored", alias.name, newest.name));
    }
  }
  // An alias is written in place, so it cannot be the only recent checkpoint that pruning leaves.
  if (is_alias(listing.entries.back().name) && listing.entries.back().step > newest.step && newest.spared.empty())
    listing.find(newest.name)->spared = "the newest with a lasting name";
}

/// Many trainings keep only "best.pt" and "last.pt". `aliases` has them in that order.
void place_without_series(FileSystem& fs, std::vector<Entry> aliases, Listing& listing) {
  for (const StoredCounter& counter : stored_counters()) {
    const Numbering numbering{.key = counter.key, .counts = counter.counts};
    std::vector<Entry> placed = aliases;
    if (!std::ranges::all_of(placed, [&](Entry& alias) { return numbering.place(fs, alias); })) continue;
    std::ranges::stable_sort(placed, {}, &Entry::step);
    listing.entries = std::move(placed);
    return;
  }
  if (aliases.size() != 2 || !is_best_alias(aliases[0].name)) return;
  for (Entry& alias : aliases) {
    alias.step = std::ssize(listing.entries) + 1;
    alias.counts = Counts::kPlace;
    listing.entries.push_back(std::move(alias));
  }
}

}  // namespace

void insert_alias(Entry alias, Listing& listing) {
  const auto place = std::ranges::lower_bound(listing.entries, alias.step, {}, &Entry::step);
  listing.entries.insert(place, std::move(alias));
}

bool take_recorded_step(FileSystem& fs, Entry& entry) {
  const auto checkpoint = open_entry(fs, entry);
  if (!checkpoint || !checkpoint->step) return false;
  entry.step = *checkpoint->step;
  entry.counts = Counts::kSteps;
  if (const auto epoch = stored_count(*checkpoint, "epoch")) entry.epoch = epoch;
  return true;
}

void place_aliases(FileSystem& fs, std::vector<Entry> aliases, bool steps_are_recorded, Listing& listing) {
  const std::size_t last_count = std::ranges::stable_partition(aliases, is_best_alias, &Entry::name).size();
  const std::string best = aliases.size() - last_count == 1 ? aliases[0].name : "";
  std::erase_if(aliases, [&](const Entry& alias) { return listing.find(alias.name) != nullptr; });
  for (const Entry& alias : aliases) {
    if (is_surely_checkpoint(alias.name) || fs.is_directory(alias.path)) listing.other_models.push_back(alias.name);
  }
  listing.best_copy = best;
  if (steps_are_recorded) {
    place_by_recorded_step(fs, std::move(aliases), listing);
  } else if (!listing.entries.empty() && !aliases.empty()) {
    place_in_series(fs, std::move(aliases), listing);
  } else if (last_count > 0 && aliases.size() > 1) {
    place_without_series(fs, std::move(aliases), listing);
  }
  if (listing.entries.empty()) listing.best_copy.clear();
  std::erase_if(listing.other_models, [&](const std::string& name) { return listing.find(name) != nullptr; });
}

}  // namespace tensorkeep
