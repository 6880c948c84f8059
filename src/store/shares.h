#pragma once

#include <vector>

#include "store/step_writer.h"

// Which rank writes what. Nothing is assumed to be replicated: tensors count as the same where their hashes are.
// The step's tree is rank 0's, and whatever differs on another rank is kept under kRanksKey.

namespace tensorkeep {

/// What a rank holds, for plan_shares(). Takes the hashes of all its tensors.
Value inventory_of(const Checkpoint& state, int rank, ContentHashes& hashes);

/// Which rank wrote each tensor or piece, by its name, place and size.
using Writers = std::unordered_map<std::string, std::size_t>;

/// Gives each tensor and each piece to one of the ranks that hold it, so that all write about as much.
/// Each stays with the rank in `writers`, which is updated, as a file can be reused only while its tensors stay
/// together. Throws MismatchError if copies of one piece differ.
Value plan_shares(const std::vector<Value>& inventories, Writers& writers);

Checkpoint share_of(const Checkpoint& state, int rank, const Value& plan);

/// The state as one of `size` ranks saved it. A rank that did not exist then gets rank 0's, but no random generators.
Checkpoint as_seen_by(Checkpoint step, int rank, int size, const Observer& observer);

}  // namespace tensorkeep
