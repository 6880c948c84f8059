#pragma once

#include <string_view>

// What is surely training state, and so may be deleted. These lists say what is allowed: a name that they lack stays.

namespace tensorkeep {

/// A tensor that an optimizer keeps about a weight, and that is not a copy of it: "state/0/exp_avg".
bool names_optimizer_slot(std::string_view tensor_name);

/// A tensor under a key that can mean nothing else: "optimizer/moments/fc.weight", but not "opt/fc.weight".
bool lies_under_optimizer(std::string_view tensor_name);

/// A file or folder that can be nothing but state: "optimizer.pt", "rng_state.pth". Not "scaler.pt", which may scale
/// features, nor "custom_checkpoint_0.pkl", which may be any object's.
bool surely_names_state(std::string_view name);

/// The key by which a gradient scaler's state is known.
inline constexpr std::string_view kGradientScalerKey = "_growth_tracker";

/// A file which shows that the save's loader wants all its files even to evaluate, as SpeechBrain's does.
bool marks_indivisible_save(std::string_view name);

}  // namespace tensorkeep
