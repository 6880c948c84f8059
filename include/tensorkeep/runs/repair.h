#pragma once

#include <string>
#include <vector>

#include "tensorkeep/facts/listing.h"

namespace tensorkeep {

/// What it takes to bring the journal of one of our runs in line with its step folders.
struct Repair {
  /// Whole steps that the journal did not list, with the scores that they were saved with.
  std::vector<Entry> recovered;
  /// Steps whose folders are gone. The journal forgets them.
  std::vector<Entry> missing;
  /// The names of the steps that get a pin, because a lost record may have pinned them or scored them best.
  std::vector<std::string> pinned;
  /// The names of the steps that have their training state, which the journal took for deleted.
  std::vector<std::string> resumable;
  /// Folders that are neither listed nor whole, each with what is wrong. They are left as they are.
  std::vector<std::pair<std::string, std::string>> broken;
  std::size_t damaged_records = 0;

  bool changes_anything() const {
    return !recovered.empty() || !missing.empty() || !resumable.empty() || damaged_records > 0;
  }
};

/// Only adds records, so it loses nothing and is safe beside a running training. With `apply` false it changes nothing.
Repair repair_run(const std::string& folder, bool apply, const Context& context = {});

}  // namespace tensorkeep
