#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/observer.h"

namespace tensorkeep {

/// Which tensors to take, and under what names. The steps apply in this order. Patterns match from a name's start.
struct Selection {
  /// If there are any, only tensors that match one stay.
  std::vector<std::string> keep;
  std::vector<std::string> drop;
  /// Drops all but the model's tensors, and gives those the names that `load_state_dict` expects.
  /// `keep` and `drop` then match those names as well as the stored ones.
  bool model_only = false;
  /// Removes "module.", "_orig_mod." and the like.
  bool strip_wrappers = false;
  /// Pattern and replacement.
  std::vector<std::pair<std::string, std::string>> rename;
};

/// Throws Error if nothing would remain, or two tensors would get one name.
Checkpoint select(Checkpoint checkpoint, const Selection& selection, const Observer& observer = {});

/// Removes tensors, from the tree too, and returns their names.
std::vector<std::string> drop_tensors(Checkpoint& checkpoint, const std::function<bool(const Tensor&)>& unwanted);

}  // namespace tensorkeep
