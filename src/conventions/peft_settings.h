#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/pattern.h"
#include "facts/adapter.h"

// PEFT's configuration, read and written by PEFT's rules.

namespace tensorkeep {

inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
/// In a checkpoint's metadata: JSON with the "config", and for a live model its "root" and what else was "trained".
inline constexpr std::string_view kAdapterRecord = "tensorkeep.adapter";
/// In the metadata of an adapter that was saved without its base: JSON with the "shape" and "start" of some "weights",
/// the names of the "new" ones, and the "settings" that were changed.
inline constexpr std::string_view kBaseRecord = "tensorkeep.base";
/// Diffusers' metadata, whose keys start with their component: "unet.lora_alpha".
inline constexpr std::string_view kPipelineAdapterRecord = "lora_adapter_metadata";

class LoraSettings {
 public:
  /// Throws Error for a malformed pattern.
  explicit LoraSettings(Value config);

  std::int64_t rank_of(const std::string& module) const;
  double scale_of(const std::string& module) const;
  /// That of a module which no pattern matches.
  double usual_scale() const;

 private:
  /// The first that matches counts. Those that are one whole name, as ours are, need no search.
  struct Overrides {
    std::vector<double> numbers;
    std::vector<std::pair<Pattern, std::size_t>> patterns;
    std::unordered_map<std::string, std::size_t> names;
  };

  static Overrides overrides_from(const Value& patterns);
  double setting_for(const std::string& module, const Overrides& overrides, std::string_view usual) const;
  double scale_from(double alpha, double rank) const;

  Value config_;
  Overrides ranks_;
  Overrides alphas_;
};

/// One component's configuration, out of diffusers' metadata. Null if it has none.
Value settings_of_component(const Value& metadata, std::string_view component);

/// Sets what the configuration says of the adapter's kind.
void decide_kind(const Value& config, Adapter& adapter);

/// Whether PEFT would put a layer on this module. False where that is not certain.
bool surely_targets(const Value& config, const std::string& module);
/// Whether the tensor lies in one of the `modules_to_save`.
bool is_in_saved_module(const Value& config, std::string_view name);
/// The rows of a module that `trainable_token_indices` names.
std::vector<std::int64_t> trained_rows(const Value& config, std::string_view module);

/// The settings in which LoRAs may differ and still have a mean.
std::span<const std::string_view> settings_of_lora_shape();
/// A copy under which PEFT builds just these layers, with their ranks, and each with the usual scale.
Value configured_for(const Value& config, const std::vector<LoraLayer>& layers, bool has_new_modules);

}  // namespace tensorkeep
