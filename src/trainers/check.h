#pragma once

#include <optional>
#include <string_view>

#include "facts/save.h"
#include "saves/examine.h"
#include "tensorkeep/facts/listing.h"

// Settling an entry's state from its headers, or from all its data. Only damage makes it incomplete: an I/O error is
// thrown.

namespace tensorkeep {

Save survey(FileSystem& fs, const Entry& entry);

/// Returns whether the entry may be chosen. An unreadable one may: that is no damage, and opening it says why it fails.
bool check(FileSystem& fs, Entry& entry, Need need = Need::kModel);

/// check(), which also gives the headers of the save's main or first model, or of its first piece. Nothing if that does
/// not open.
std::optional<Checkpoint> open_entry(FileSystem& fs, Entry& entry);
/// The same, which gives the save with the headers of all its parts.
std::optional<Save> open_all_of_entry(FileSystem& fs, Entry& entry);

/// Reads all of the save, or of one of its parts. A file that has gone counts as damage.
Examination examine(const Entry& entry, const Context& context, const std::string& part = "");
/// Makes the entry incomplete or not finite, as it was found. One that could not be read only gets its problem.
void mark_findings(Entry& entry, const Examination& found);

void mark_unfinished(Entry& entry, std::string_view why);
/// The newest is unfinished while it lacks files that the one before it has.
void mark_unfinished_newest(FileSystem& fs, Listing& listing);

}  // namespace tensorkeep
