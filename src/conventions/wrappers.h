#pragma once

#include <span>
#include <string>
#include <string_view>

// One weight goes by several names, depending on what wrapped the model when it was saved.

namespace tensorkeep {

/// Without what torch.compile, FSDP and activation checkpointing add at any depth: "a._orig_mod.b" is "a.b".
std::string without_inner_wrappers(std::string_view name);
bool has_inner_wrapper(std::string_view name);

/// What wraps a whole model, such as "module.". These are fine names for layers too, so they count as wrappers only
/// where all of a model's names start with them.
std::span<const std::string_view> outer_wrappers();

/// Without either kind, for where there is only the one name to go by.
std::string without_wrappers(std::string_view name);

/// "conv.parametrizations.weight.original0" is "conv.weight_g". Other names stay.
std::string with_old_weight_norm(const std::string& name);

/// "LayerNorm.gamma" in the first BERTs is "LayerNorm.weight", and Transformers loads it so. Other names stay.
std::string with_todays_norm_names(const std::string& name);

/// The first T5s were published with a weight that no T5 has.
inline bool is_ignored_by_loader(std::string_view name) {
  return name == "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight";
}

/// Whether a state dict's key is that of what a module's get_extra_state() returned.
inline bool is_extra_state(std::string_view key) { return key.ends_with("_extra_state"); }

}  // namespace tensorkeep
