#pragma once

#include <string>
#include <vector>

#include "tensorkeep/core/value.h"

// A lossless JSON form of a tree of plain values and tensors. docs/run-format.md describes it.
// It has no way to name a class, so that nothing read from it can become code in a pickle.

namespace tensorkeep {

/// Objects become null, and their paths are added to `left_out`; objects that hold tensors become maps.
Value encode_tree(const Value& tree, std::vector<std::string>& left_out);
Value decode_tree(const Value& encoded);

/// The tree without classes: what encode_tree() keeps of it.
Value plain_tree(const Value& tree, std::vector<std::string>& left_out);

}  // namespace tensorkeep
