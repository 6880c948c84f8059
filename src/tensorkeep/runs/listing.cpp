#include "tensorkeep/runs/listing.h"

#include <array>
#include <chrono>

#include "tensorkeep/core/text.h"
#include "tensorkeep/runs/annotations.h"
#include "tensorkeep/runs/ledger.h"
#include "tensorkeep/runs/logs/log.h"
#include "tensorkeep/runs/trainers/trainers.h"

namespace tensorkeep {
namespace {

/// A log that the user names takes the place of what the trainer recorded.
void score_from_log(FileSystem& fs, const RunOptions& options, Listing& listing) {
  const Log log = read_log(fs, options.log);
  std::ranges::copy(log.notes, std::back_inserter(listing.notes));
  Matched matched = match_log(log, listing, options);
  if (!listing.entries.empty() && matched.unmatched.empty() && std::ranges::all_of(matched.metrics, &Metrics::empty)) {
    fail(
        "{}: none of its scores belongs to a checkpoint of {}\n  hint: a score needs the step, epoch or name of its "
        "checkpoint",
        options.log, listing.folder);
  }
  for (std::size_t i = 0; i < listing.entries.size(); ++i) listing.entries[i].metrics = std::move(matched.metrics[i]);
  listing.unmatched = std::move(matched.unmatched);
  listing.metric.clear();
  listing.mode.reset();
  listing.named_best.clear();
  listing.best_copy.clear();
}

}  // namespace

std::string_view name_of(State state) {
  constexpr std::array kNames = {"unchecked", "complete", "incomplete", "leftover", "abandoned", "removed"};
  return kNames[static_cast<std::size_t>(state)];
}

std::string_view name_of(Mode mode) { return mode == Mode::kMin ? "min" : "max"; }

Mode parse_mode(std::string_view name) {
  if (name != "min" && name != "max") fail("the mode must be \"min\" or \"max\", not {}", quote(name));
  return name == "min" ? Mode::kMin : Mode::kMax;
}

Entry* Listing::find(std::string_view name) {
  const auto found = std::ranges::find(entries, name, &Entry::name);
  return found == entries.end() ? nullptr : &*found;
}

Listing list_run(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail) {
  const bool ours = is_own_run(fs, folder);
  Listing listing = ours ? Ledger(fs, folder).listing() : list_other_trainer(fs, folder, options, detail);
  if (!ours) apply_annotations(fs, listing);
  if (detail == Detail::kScores && !options.log.empty()) score_from_log(fs, options, listing);
  return listing;
}

bool check(FileSystem& fs, Entry& entry) {
  if (entry.state == State::kUnchecked) open_entry(fs, entry);
  return entry.state == State::kComplete;
}

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

}  // namespace tensorkeep
