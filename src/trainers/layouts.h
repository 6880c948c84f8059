#pragma once

#include <span>

#include "trainers/trainers.h"

// The parts that list_other_trainer() is made of.

namespace tensorkeep {

/// Marks entries of `listing` as leftovers, and notes `why`.
void mark_leftovers(std::span<Entry> entries, std::string_view why, Listing& listing);

/// Nothing unless `names`, the folder's, hold a state file or a TensorFlow checkpoint.
std::optional<Listing> list_tensorflow(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                                       const RunOptions& options);
void add_athena_scores(FileSystem& fs, Listing& listing);

/// Any folder whose checkpoints have numbers in their names.
Listing list_numbered(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                      const RunOptions& options);
/// Adds the scores that the trainer keeps in its checkpoints, or beside them.
void add_recorded_scores(FileSystem& fs, Listing& listing);

void add_hugging_face_scores(FileSystem& fs, Listing& listing);
/// Where a training began again in a used folder, marks the old one's higher steps as leftovers.
void mark_earlier_hugging_face_training(FileSystem& fs, Listing& listing);

/// Gives an entry the step, and Lightning's epoch, that its file records. Returns whether it records one.
bool take_recorded_step(FileSystem& fs, Entry& entry);
/// Adds those of `aliases`, such as "last.pt", whose place in the run can be told, and notes the others that matter.
/// `steps_are_recorded` says that the entries have the steps that their files record, not the numbers in their names.
void place_aliases(FileSystem& fs, std::vector<Entry> aliases, bool steps_are_recorded, Listing& listing);

/// Whether there is a file of weights in a folder, or in one just below it.
bool holds_weights(FileSystem& fs, const std::string& folder);
/// Orbax renames a step into place once it is whole.
bool is_orbax_step(FileSystem& fs, const std::string& path);
/// The tensors of all parts of a checkpoint that is a folder of several, such as "encoder.pt" and "decoder.pt".
Checkpoint open_parts(FileSystem& fs, const std::string& folder);
/// For checkpoints that are folders: marks those that the trainer had not finished writing.
void mark_unfinished_folders(FileSystem& fs, Listing& listing);

}  // namespace tensorkeep
