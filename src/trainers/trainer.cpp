#include "trainers/trainer.h"

#include "io/paths.h"
#include "trainers/check.h"
#include "trainers/general_rule.h"
#include "trainers/stored_values.h"

namespace tensorkeep {

void Trainer::list(const RunFolder& folder, Listing& listing) const { list_by_general_rule(*this, folder, listing); }

void Trainer::read_records(FileSystem& fs, Listing& listing) const {
  StoredCounts counts;
  for (Entry& entry : listing.entries) {
    const auto checkpoint = entry.state == State::kRemoved ? std::nullopt : open_entry(fs, entry);
    if (!checkpoint) continue;
    counts.add(*checkpoint, entry);
    read_save(*checkpoint, entry, listing);
  }
  counts.explain_numbers(listing);
}

void Trainer::read_save(const Checkpoint& checkpoint, Entry& entry, Listing& /*listing*/) const {
  take_stored_scores(checkpoint, checkpoint.tree, entry);
  take_stored_scores(checkpoint, checkpoint.tree["metrics"], entry);
}

void Trainer::remove(FileSystem& fs, const Listing& listing, const std::vector<Entry>& saves,
                     const RunOptions& /*options*/) const {
  for (const Entry& save : saves) {
    // After a crash, what is left must not pass for a whole save.
    if (!save.marker.empty()) fs.remove(join_path(save.path, save.marker));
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
