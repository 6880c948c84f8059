#pragma once

#include <string>
#include <vector>

#include "store/ledger.h"

// The journal and the step folders may disagree, after a crash, a copy that was cut short, or a deletion by hand. A
// manifest holds all that a commit does, so a whole step can always be entered again.

namespace tensorkeep {

/// A whole step that the journal does not list.
struct FoundStep {
  enum class Cause : std::uint8_t {
    kNotCommitted,    ///< Its writer is about to commit it, or crashed just before.
    kWriterReplaced,  ///< Its writer could no longer commit it.
    kRecordLost,
    kSuccessorLost,  ///< It was pruned in favour of a step that is missing, as in a copy of a live run.
    kNotDeleted,     ///< It was pruned, but is still there, or is there again.
  };

  Entry entry;
  Criterion criterion;
  Cause cause = Cause::kRecordLost;
};

struct Findings {
  /// Oldest first.
  std::vector<FoundStep> found;
  /// The steps that the journal lists, and whose folders are gone.
  std::vector<std::string> missing;
  /// Folders that are not listed and not whole, but that may once have been steps; each with what is wrong.
  std::vector<std::pair<std::string, std::string>> broken;
  /// Folders that were never whole. Only the current writer may delete them.
  std::vector<std::string> unfinished;
  /// What is left of steps that were pruned. It is of no use to anyone.
  std::vector<std::string> remains;
  /// The steps that are to stay pinned, as a lost record may have pinned them, or scored them best.
  std::vector<std::string> to_hold;
};

/// Only to whoever is going to record the findings do pruned folders matter: for a reader, they are on their way out.
enum class Looker : std::uint8_t { kReader, kWriter };

/// Safe beside a live writer. Refreshes the ledger if they differ.
Findings compare_with_folders(FileSystem& fs, Ledger& ledger, Looker looker);

/// Enters the steps that were found, with the pins.
void adopt_found(Ledger& ledger, const Findings& findings);

/// For all who append without being the writer. A further record would hide that the journal has lost its end.
void record_losses(FileSystem& fs, Ledger& ledger);

/// By its manifest and its files' sizes. Empty if the step is whole.
std::string why_not_whole(FileSystem& fs, const Entry& entry);

/// Tells the user, in the listing's notes and losses, and marks its missing entries.
void describe_findings(const Findings& findings, const Ledger& ledger, Listing& listing);
void mark_missing(const std::vector<std::string>& missing, Listing& listing);

/// Says so if pins from a recovery keep steps from being pruned.
void note_held_steps(const Ledger& ledger, const Observer& observer);

/// The run as the next writer will have it.
Listing list_own_run(FileSystem& fs, const std::string& folder);

/// If the folder `step` is a step in a run, and we may write there, records that it is damaged, or that it no longer
/// is.
void report_verdict(FileSystem& fs, const std::string& step, bool is_sound);
inline void report_damage(FileSystem& fs, const std::string& step) { report_verdict(fs, step, false); }

}  // namespace tensorkeep
