#pragma once

#include "tensorkeep/core/checkpoint.h"

namespace tensorkeep {

/// Where, in a step's tree, the ranks after the first keep what is their own.
inline constexpr std::string_view kRanksKey = "tensorkeep_ranks";
/// Beside the paths in a rank's map there. The keys that the rank has of each map that ranks hold together, by its
/// path.
inline constexpr std::string_view kOwnKeysKey = "tensorkeep_keys";
/// Its own copies of pieces that another rank holds with other values: lists of the whole's name, the start and the
/// copy.
inline constexpr std::string_view kReplicasKey = "tensorkeep_replicas";
/// In a receipt: what it adds to rank 0's maps, as lists of the map's path, the key and the value.
inline constexpr std::string_view kAdditionsKey = "tensorkeep_additions";

/// Where, in a step's tree, Python keeps the global random generators.
inline constexpr std::string_view kGeneratorsKey = "tensorkeep_rng_state";

/// Whether a set of weights has one of the names that trainers give the model itself.
bool is_main_weight_set(std::string_view path);

/// Whether its trainer loads a file of this name only with the state around the model, as Lightning does a ".ckpt".
bool is_loaded_whole(const Checkpoint& checkpoint, std::string_view file_name);

/// The role that a name alone suggests, in any framework's spelling: names outlive conversions.
Role role_from_name(std::string_view name);

/// Whether it is a parameter that is filed under its optimizer: "optimizer/target/kernel".
bool is_optimized_parameter(std::string_view name);

/// "fc.weight" and "dense/kernel", but not "bn.running_mean".
bool is_named_like_weight(std::string_view name);

/// Gives every tensor the role of its name. If there is a tree, also finds the sets of weights in it ("state_dict",
/// a pickled module), sets apart what lies beside them, and takes the step from it. Stated roles stay.
void assign_roles(Checkpoint& checkpoint);
/// The same for a tree that JAX's libraries saved.
void assign_jax_roles(Checkpoint& checkpoint);

}  // namespace tensorkeep
