#pragma once

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep {

/// Where, in a step's tree, the ranks after the first keep what is their own.
inline constexpr std::string_view kRanksKey = "tensorkeep_ranks";

/// The role that a name alone suggests, in any framework's spelling: names outlive conversions.
Role role_from_name(std::string_view name);

/// Gives every tensor the role of its name. If there is a tree, also finds the sets of weights in it ("state_dict",
/// a pickled module), sets apart what lies beside them, and takes the step from it.
void assign_roles(Checkpoint& checkpoint);

}  // namespace tensorkeep
