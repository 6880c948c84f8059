#pragma once

#include <map>
#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/facts/listing.h"

// The scores that a training loop stores beside the weights.

namespace tensorkeep {

/// Takes the values of a map whose names are those of scores.
void take_stored_scores(const Checkpoint& checkpoint, const Value& map, Entry& entry);

/// The same for the maps below it: "metrics" gives "loss", and "val_metrics" gives "val_metrics/loss".
void take_nested_scores(const Checkpoint& checkpoint, const Value& map, Entry& entry);

/// Many loops store their best score so far, as "best_acc1". The first save to have the best such value achieved it,
/// or the one before, if the loop saves before it updates that value.
class RunningBests {
 public:
  /// From oldest to newest. `entry` must outlive this.
  void add(const Checkpoint& checkpoint, Entry& entry);
  void apply(Listing& listing) const;

 private:
  struct Stored {
    double value;
    Entry* entry;
  };

  static void apply(const std::string& name, const std::vector<Stored>& values, Listing& listing);

  std::map<std::string, std::vector<Stored>> by_name_;
};

}  // namespace tensorkeep
