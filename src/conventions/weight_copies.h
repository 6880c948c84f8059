#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/checkpoint.h"

// Tells which of the models in a file is a second copy of another, as a moving average is.

namespace tensorkeep {

/// A model inside a checkpoint, while its facts are being decided.
struct FoundPart {
  PartFacts facts;
  std::vector<Tensor*> tensors;
  /// It has one of the names that trainers give the model itself.
  bool is_main = false;
  /// Its name or its counters say that it is a moving average.
  bool is_average = false;
  /// It is what a moving average keeps of the model that it follows, which the file may hold elsewhere too.
  bool is_followed_model = false;
};

/// What its model's loader calls it.
inline const std::string& key_in_part(const Tensor& tensor) {
  return tensor.name_in_part.empty() ? tensor.name : tensor.name_in_part;
}

/// "ema", "state_dict_ema", "G_ema", "swa_model", but not "schema".
bool is_name_of_average(std::string_view name);

/// Sets `is_copy` and `copy_of`. Gives a bare list of parameters its model's names, if only one pairing fits.
void find_weight_copies(std::vector<FoundPart>& parts, const Checkpoint& checkpoint);

/// The same for a moving average in a file of its own. Each must have a part. Returns whether it has names now.
bool give_names_from(Checkpoint model, Checkpoint& average);

}  // namespace tensorkeep
