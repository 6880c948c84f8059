#include "conventions/setting_versions.h"

#include <initializer_list>
#include <string>
#include <string_view>

namespace tensorkeep {
namespace {

/// Null in one version, and worked out from the others in the next.
constexpr std::string_view kDerivedSettings[] = {"head_dim", "layer_types"};

/// What Qwen2-VL and its like had at the top before they had a "text_config".
constexpr std::string_view kSettingsOfText[] = {"rope_theta", "rope_scaling", "hidden_act", "rms_norm_eps",
                                                "num_attention_heads"};

/// Sets `key` to the first of these settings that there is.
void take_first_of(const Value& settings, std::initializer_list<std::string_view> old_keys, const Value& into,
                   std::string_view key) {
  for (const std::string_view old_key : old_keys) {
    if (!settings[old_key].is_null()) return into.set(key, settings[old_key]);
  }
}

/// A copy of RoPE's settings, with one name for each of its types.
Value with_todays_rope_type(const Value& settings) {
  const Value parameters = settings.shallow_copy();
  std::string type = parameters["rope_type"].str_or(parameters["type"].str_or("default"));
  // The model's class decides these.
  if (type == "mrope" || type == "axial") type = "default";
  if (!parameters["long_factor"].is_null()) type = "longrope";  // Phi-3 called it "su" or "yarn".
  parameters.erase("type");
  parameters.set("rope_type", type);
  return parameters;
}

/// What Transformers 5 makes of the settings of version 4. Empty if there are none.
Value rope_parameters_from(const Value& settings) {
  const Value& scaling = settings["rope_scaling"];
  const Value parameters = scaling.is(Value::Kind::kMap) ? scaling.shallow_copy() : Value::map();
  take_first_of(settings, {"rope_theta", "global_rope_theta", "rotary_emb_base"}, parameters, "rope_theta");
  take_first_of(settings, {"partial_rotary_factor", "rotary_pct"}, parameters, "partial_rotary_factor");
  return parameters.entries().empty() ? parameters : with_todays_rope_type(parameters);
}

/// Gemma 3 and ModernBERT have them for each kind of layer.
Value rope_parameters_by_layer_from(const Value& settings) {
  const Value sliding = Value::map();
  take_first_of(settings, {"rope_local_base_freq", "local_rope_theta"}, sliding, "rope_theta");
  return Value::map({{"full_attention", rope_parameters_from(settings)}, {"sliding_attention", sliding}});
}

void place_rope(const Value& settings, const Value& other) {
  for (const std::string_view key : {"rope_scaling", "rope_parameters"}) {
    if (settings[key].is(Value::Kind::kMap)) settings.set(key, with_todays_rope_type(settings[key]));
  }
  if (!settings["rope_parameters"].is_null()) return;
  if (const Value& theirs = other["rope_parameters"]; theirs.is(Value::Kind::kMap)) {
    const bool is_by_layer = !theirs["full_attention"].is_null();
    settings.set("rope_parameters",
                 is_by_layer ? rope_parameters_by_layer_from(settings) : rope_parameters_from(settings));
    settings.erase("rope_theta");
    settings.erase("rope_scaling");
  } else if (other["rope_scaling"].is(Value::Kind::kMap) && settings["rope_scaling"].is_null() &&
             settings["text_config"].is_null()) {
    // A version that does not know the setting does not scale.
    settings.set("rope_scaling", {});
  }
}

void place_towers(const Value& settings, const Value& other) {
  for (const auto& [key, theirs] : other.entries()) {
    const Value& ours = settings[key.str()];
    if (!ours["model_type"].is(Value::Kind::kString)) continue;
    // A tower had no type of its own at first, or the whole model's: "qwen2_vl" for "qwen2_vl_vision".
    if (!ours["model_type"].str().empty() && ours["model_type"] != settings["model_type"]) continue;
    const Value tower = ours.shallow_copy();
    tower.erase("model_type");
    settings.set(key.str(), tower);
  }
  if (settings["text_config"].is_null() && other["text_config"].is(Value::Kind::kMap)) {
    const Value of_text = Value::map();
    for (const std::string_view key : kSettingsOfText) take_first_of(settings, {key}, of_text, key);
    settings.set("text_config", of_text);
  }
}

}  // namespace

Value with_settings_placed_like(const Value& settings, const Value& other) {
  const Value placed = settings.shallow_copy();
  place_towers(placed, other);
  place_rope(placed, other);
  // Later versions write null for a window that is not used.
  if (settings["use_sliding_window"] == Value(false)) placed.erase("sliding_window");
  for (const std::string_view key : kDerivedSettings) {
    if (settings[key].is_null()) placed.erase(key);
  }
  // Transformers 5 always writes true for T5's family, and has a new name for what the setting did there.
  if (!settings["feed_forward_proj"].is_null()) {
    if (settings["scale_decoder_outputs"].is_null() && !other["scale_decoder_outputs"].is_null())
      placed.set("scale_decoder_outputs", settings["tie_word_embeddings"] != Value(false));
    placed.erase("tie_word_embeddings");
  }
  return placed;
}

void set_rope(const Value& config, const Value& parameters) {
  if (!config["rope_parameters"].is_null() || parameters["rope_theta"].is_null()) {
    config.set("rope_parameters", parameters);
    // A loader prefers the old name.
    config.erase("rope_scaling");
    return;
  }
  if (rope_parameters_from(config) == with_todays_rope_type(parameters)) return;
  const bool is_plain = parameters["rope_type"] == Value("default") && parameters.entries().size() == 2;
  config.set("rope_theta", parameters["rope_theta"]);
  config.set("rope_scaling", is_plain && config["rotary_emb_base"].is_null() ? Value() : parameters);
}

}  // namespace tensorkeep
