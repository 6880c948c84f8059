#include "trainers/trainer.h"

#include "conventions/metrics.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"
#include "trainers/general_rule.h"
#include "trainers/score_files.h"
#include "trainers/stored_scores.h"
#include "trainers/stored_values.h"

namespace tensorkeep {

void Trainer::list(const RunFolder& folder, Listing& listing) const { list_by_general_rule(*this, folder, listing); }

void Trainer::read_records(FileSystem& fs, Listing& listing) const {
  StoredCounts counts;
  RunningBests bests;
  for (Entry& entry : listing.entries) {
    if (entry.state == State::kRemoved) continue;
    if (const auto checkpoint = open_entry(fs, entry)) {
      counts.add(*checkpoint, entry);
      bests.add(*checkpoint, entry);
      read_save(*checkpoint, entry, listing);
    }
    take_scores_from_side_file(fs, entry);
  }
  counts.explain_numbers(listing);
  counts.look_for_other_trainings(listing);
  bests.apply(listing);
}

void Trainer::read_save(const Checkpoint& checkpoint, Entry& entry, Listing& /*listing*/) const {
  take_stored_scores(checkpoint, checkpoint.tree, entry);
  take_nested_scores(checkpoint, checkpoint.tree, entry);
  for (const auto& [name, spelled] : checkpoint.metadata) {
    const auto score = parse_double(spelled);
    if (score && is_held_out(name) && names_own_score(name)) entry.metrics.emplace(name, *score);
  }
}

void Trainer::remove(FileSystem& fs, const Listing& listing, const std::vector<Entry>& saves,
                     const RunOptions& /*options*/) const {
  for (const Entry& save : saves) {
    // After a crash, what is left must not pass for a whole save.
    // Of a link, only the link goes.
    const bool is_link = fs.is_link(save.path);
    if (!save.marker.empty() && !is_link) fs.remove(join_path(save.path, save.marker));
    fs.remove(save.path);
    for (const std::string& name : save.companions) fs.remove(join_path(listing.folder, name));
    // A slash in Lightning's template gives each save a folder.
    for (std::string folder = folder_of(save.name); folder != "."; folder = folder_of(folder)) {
      const std::string path = join_path(listing.folder, folder);
      if (fs.list(path).empty()) fs.remove(path);
    }
  }
}

}  // namespace tensorkeep
