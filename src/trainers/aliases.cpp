#include <array>

#include "tensorkeep/core/text.h"
#include "trainers/layouts.h"
#include "trainers/series.h"

namespace tensorkeep {
namespace {

constexpr std::array kCountKeys = {"global_step", "step", "iteration", "iter", "iter_num", "epoch"};

std::optional<std::int64_t> recorded_count(const Checkpoint& checkpoint, std::string_view key) {
  for (const Value& holder : {checkpoint.tree, checkpoint.tree["meta"]}) {
    // Ultralytics sets the epoch to -1 when the training ends.
    if (const Value& count = holder[key].plain(); count.is(Value::Kind::kInt) && count.integer() >= 0)
      return count.integer();
  }
  return std::nullopt;
}

/// How the numbers in a series' names follow from what its files record.
struct Numbering {
  std::string_view key;
  /// Names often count epochs from 1 where the files count them from 0.
  std::int64_t offset = 0;
  bool counts_steps = false;
  bool counts_epochs = false;

  bool place(FileSystem& fs, Entry& alias) const {
    const auto checkpoint = open_entry(fs, alias);
    const auto count = checkpoint ? recorded_count(*checkpoint, key) : std::nullopt;
    if (!count || *count == INT64_MAX) return false;
    alias.step = *count + offset;
    if (counts_steps) alias.counts = Counts::kSteps;
    if (counts_epochs) alias.epoch = alias.step;
    return true;
  }
};

/// As the newest entry that opens shows it.
std::optional<Numbering> numbering_of(FileSystem& fs, std::vector<Entry>& entries) {
  for (auto entry = entries.rbegin(); entry != entries.rend() && entry->counts != Counts::kPlace; ++entry) {
    const auto checkpoint = is_alias(entry->name) ? std::nullopt : open_entry(fs, *entry);
    if (!checkpoint) continue;
    for (const std::string_view key : kCountKeys) {
      const auto count = recorded_count(*checkpoint, key);
      if (count && *count >= entry->step - 1 && *count <= entry->step + 1)
        return Numbering{key, entry->step - *count, entry->counts == Counts::kSteps, entry->epoch == entry->step};
    }
    break;
  }
  return std::nullopt;
}

void insert_by_step(Entry alias, std::vector<Entry>& entries) {
  // Before the others of its step, so that a lasting name is the one that is chosen.
  const auto place = std::ranges::lower_bound(entries, alias.step, {}, &Entry::step);
  entries.insert(place, std::move(alias));
}

bool has_step(const Listing& listing, std::int64_t step) {
  return std::ranges::any_of(listing.entries, [&](const Entry& entry) { return entry.step == step && entry.usable(); });
}

void place_by_recorded_step(FileSystem& fs, std::vector<Entry> aliases, Listing& listing) {
  for (Entry& alias : aliases) {
    if (!take_recorded_step(fs, alias)) continue;
    // Lightning keeps a score only in the file of the callback that watches it.
    if (!has_step(listing, alias.step) || (listing.trainer == kLightning && is_best_alias(alias.name)))
      insert_by_step(std::move(alias), listing.entries);
  }
}

void place_in_series(FileSystem& fs, std::vector<Entry> aliases, Listing& listing) {
  const auto numbering = numbering_of(fs, listing.entries);
  const Entry newest = listing.entries.back();
  for (Entry& alias : aliases) {
    if (numbering && numbering->place(fs, alias)) {
      // One that is further but older is from an earlier training.
      const bool stale = alias.step > newest.step && alias.time < newest.time;
      if (!stale && !has_step(listing, alias.step)) insert_by_step(std::move(alias), listing.entries);
    } else if (!is_best_alias(alias.name) && alias.time > newest.time) {
      listing.notes.push_back(
          text("{} is newer than {}, but is not of the run's series, and so ignored", alias.name, newest.name));
    }
  }
  // An alias is written in place, so it cannot be the only recent checkpoint that pruning leaves.
  if (listing.entries.back().step > newest.step) listing.find(newest.name)->pinned = true;
}

/// Many trainings keep only "best.pt" and "last.pt". `aliases` has them in that order.
void place_without_series(FileSystem& fs, std::vector<Entry> aliases, Listing& listing) {
  for (const std::string_view key : kCountKeys) {
    const Numbering numbering{.key = key, .counts_steps = key != "epoch", .counts_epochs = key == "epoch"};
    std::vector<Entry> placed = aliases;
    if (!std::ranges::all_of(placed, [&](Entry& alias) { return numbering.place(fs, alias); })) continue;
    std::ranges::stable_sort(placed, {}, &Entry::step);
    listing.entries = std::move(placed);
    return;
  }
  if (aliases.size() != 2) return;
  for (Entry& alias : aliases) {
    alias.step = std::ssize(listing.entries) + 1;
    alias.counts = Counts::kPlace;
    listing.entries.push_back(std::move(alias));
  }
}

}  // namespace

bool take_recorded_step(FileSystem& fs, Entry& entry) {
  const auto checkpoint = open_entry(fs, entry);
  if (!checkpoint || !checkpoint->step) return false;
  entry.step = *checkpoint->step;
  entry.counts = Counts::kSteps;
  if (entry.name.ends_with(".ckpt") && checkpoint->tree["epoch"].is(Value::Kind::kInt))
    entry.epoch = checkpoint->tree["epoch"].integer();
  return true;
}

void place_aliases(FileSystem& fs, std::vector<Entry> aliases, bool steps_are_recorded, Listing& listing) {
  const std::size_t newest_count = std::ranges::stable_partition(aliases, is_best_alias, &Entry::name).size();
  const std::string best = aliases.size() - newest_count == 1 ? aliases[0].name : "";
  std::erase_if(aliases, [&](const Entry& alias) { return listing.find(alias.name) != nullptr; });
  if (steps_are_recorded) {
    place_by_recorded_step(fs, std::move(aliases), listing);
  } else if (!listing.entries.empty() && !aliases.empty()) {
    place_in_series(fs, std::move(aliases), listing);
  } else if (newest_count == 1 && aliases.size() > 1) {
    place_without_series(fs, std::move(aliases), listing);
  }
  if (!listing.entries.empty()) listing.best_copy = best;
}

}  // namespace tensorkeep
