#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/facts/listing.h"
#include "trainers/run_folder.h"

namespace tensorkeep {

/// What is particular to one trainer's folders. Every method but the first two falls back on the general rule, so a
/// trainer overrides only what it knows better. trainers.cpp has the list. Implementations hold no state.
class Trainer {
 public:
  enum class Ownership : std::uint8_t { kOwn, kPossible, kForeign };

  Trainer() = default;
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  virtual ~Trainer() = default;

  virtual std::string_view name() const = 0;
  /// Why the folder is this trainer's; nothing if it is not.
  virtual std::optional<Reason> recognise(const RunFolder& folder) const = 0;

  /// Adds the saves of the folder, from oldest to newest. The general rule does, asking the next six methods.
  virtual void list(const RunFolder& folder, Listing& listing) const;
  /// Whether this trainer writes names such as "epoch-#.pt".
  virtual Ownership owns(const std::string& /*series*/) const { return Ownership::kPossible; }
  /// Whether a file that is named like a save, such as "checkpoint.pth", is only what the trainer resumes from.
  virtual bool is_training_state(const std::string& /*name*/) const { return false; }
  /// For trainers that write several series, by epoch and by step: only the files say how those interleave.
  virtual bool files_record_steps() const { return false; }
  /// The file in a save's folder whose time is the save's. Without one, the weights' times are asked.
  virtual std::string_view file_written_last() const { return ""; }
  /// Adds what the trainer's way of naming says: what the number counts, or which file marks a save as finished.
  virtual void describe(const RunFolder& /*folder*/, std::vector<Entry>& /*entries*/) const {}
  /// Marks the saves of other trainings as leftovers, by the trainer's records. Returns whether the records show the
  /// rest to be of one training, so that the times of the files need not be asked.
  virtual bool separate_trainings(FileSystem& /*fs*/, Listing& /*listing*/) const { return false; }

  /// Adds what the trainer records: scores, its metric, its best, and how its logs count. This opens each save, and
  /// calls read_save().
  virtual void read_records(FileSystem& fs, Listing& listing) const;
  /// The general rule takes the scores that are stored beside the weights.
  virtual void read_save(const Checkpoint& checkpoint, Entry& entry, Listing& listing) const;
  /// Whether a save may carry the score of the validation before it, so that a log's row at its own step is better.
  virtual bool stored_scores_may_be_stale() const { return false; }
  /// Whether its own records hold every score, so that logs can add nothing.
  virtual bool records_every_score() const { return false; }

  /// Deletes saves, and keeps the trainer's own records true.
  virtual void remove(FileSystem& fs, const Listing& listing, const std::vector<Entry>& saves,
                      const RunOptions& options) const;
};

}  // namespace tensorkeep
