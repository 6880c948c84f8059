#pragma once

#include <string>
#include <vector>

#include "tensorkeep/core/observer.h"
#include "tensorkeep/core/value.h"

namespace tensorkeep {

/// The routine of one export: a line for people, and every name for programs.
class Account {
 public:
  void add(const Tally& tally);

  /// "25 tensors averaged; 50 tensors and 5 files left out as training state". Empty if nothing was added.
  std::string summary() const;
  /// A list of maps with an "action", a "kind" and "names".
  Value to_value() const;

 private:
  /// One for each action and kind.
  std::vector<Tally> tallies_;
};

}  // namespace tensorkeep
