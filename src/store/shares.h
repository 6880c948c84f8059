#pragma once

#include <vector>

#include "store/step_writer.h"

// Which rank writes what. Nothing is assumed to be replicated: tensors count as the same where their hashes are.
// The step's tree is rank 0's, with the weights and optimizer state that only other ranks hold, as a pipeline's later
// stages do. Whatever differs on another rank is kept under kRanksKey.

namespace tensorkeep {

/// Gives each box of a piece of several boxes a tensor of its own. The tree names the first.
void take_boxes_apart(Checkpoint& state);

/// What a rank holds, for plan_shares(). Takes the hashes of all its tensors.
Value inventory_of(const Checkpoint& state, int rank, ContentHashes& hashes);

/// Which rank wrote each tensor or piece, by its name, place and size.
using Writers = std::unordered_map<std::string, std::size_t>;

/// Gives each tensor and each piece to one of the ranks that hold it, so that all write about as much.
/// Each stays with the rank in `writers`, which is updated, as a file can be reused only while its tensors stay
/// together.
Value plan_shares(const std::vector<Value>& inventories, Writers& writers);

Checkpoint share_of(const Checkpoint& state, int rank, const Value& plan);

/// What the names of a rank's own tensors start with.
std::string prefix_of_rank(int rank);
Value with_tensors_renamed(const Value& tree, const std::function<std::string(const std::string&)>& rename);

}  // namespace tensorkeep
