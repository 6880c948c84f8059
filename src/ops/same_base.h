#pragma once

#include <span>
#include <string>

#include "facts/adapter.h"
#include "tensorkeep/core/checkpoint.h"

// Whether an adapter is given the base that it was trained with, as far as its save can show.

namespace tensorkeep {

/// Whether two samples, each from the start of a weight's first row, may be of one weight in another dtype or
/// quantisation.
bool may_be_one_weight(std::span<const double> first, std::span<const double> second, bool is_matrix);

/// The name of a weight of `base` that is not the one that the adapter's save holds frozen, or has a sample of. Empty
/// if none is shown to differ.
std::string weight_of_another_base(const Checkpoint& base, const Checkpoint& file, const Adapter& adapter);

}  // namespace tensorkeep
