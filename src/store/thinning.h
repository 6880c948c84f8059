#pragma once

#include <map>
#include <string>
#include <vector>

#include "store/recovery.h"
#include "tensorkeep/core/error.h"

// Deleting steps, or their training state. The journal is told first, and then the files go; on a full disk, where it
// cannot be told, files go until it can.

namespace tensorkeep {

/// By a step's name, why its files could not all be deleted.
using Undeleted = std::map<std::string, std::string>;

/// A `token` must be the writer's. `choose` is asked again whenever the journal has grown.
Undeleted remove_steps(FileSystem& fs, Ledger& ledger, const std::string& token, const Ledger::Chooser& choose);
Undeleted shed_steps(FileSystem& fs, Ledger& ledger, const std::string& token, const Ledger::Chooser& choose);

/// For steps whose records are in the journal already.
Undeleted delete_steps(FileSystem& fs, const std::string& run, const std::vector<std::string>& names);
Undeleted delete_states(FileSystem& fs, const std::string& run, const std::vector<std::string>& names);

/// Deletes what no process can need: the remains of pruned steps, and the partial files of dead writers. It writes
/// nothing, and so works on a full disk.
Undeleted clear_litter(FileSystem& fs, const std::string& run, const Findings& findings);

/// Those of `names` that have all their training state though the journal says otherwise: after a crash, in a copy of a
/// live run, or from a backup.
std::vector<std::string> shed_without_marker(FileSystem& fs, const Ledger& ledger, std::vector<std::string> names);
/// Records those as whole, so that the rules decide again. Of the others that were shed, deletes what is left.
Undeleted finish_shedding(FileSystem& fs, Ledger& ledger, std::vector<std::string> names);

bool is_out_of_space(const IoError& error);

}  // namespace tensorkeep
