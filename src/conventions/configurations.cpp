#include "conventions/configurations.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "conventions/setting_versions.h"
#include "core/pattern.h"
#include "io/paths.h"

namespace tensorkeep {

bool defines_model(std::string_view file_name) {
  static const Pattern kDefining(R"((?x) (?:
        (adapter_ | preprocessor_ | processor_ | scheduler_ | tokenizer_)? config \.json  # config.json
      | (tokenizer | vocab | added_tokens | modules | model_index) \.json                 # tokenizer.json
      | (vocab | merges | tokens) \.txt | .* \.(model | spm | tiktoken | codes)           # merges.txt, spiece.model
      ) $)");
  return kDefining.match(file_name).has_value();
}

bool is_version_setting(std::string_view key) {
  return key.ends_with("_version") || key == "__version__" || key == "version";
}

bool is_tokenizer_file(std::string_view file_name) {
  static const Pattern kOthers(R"((tokenizer_config|special_tokens_map|added_tokens)\.json$|merges\.txt$|.*\.codes$)");
  return holds_vocabulary(file_name) || kOthers.match(file_name);
}

bool holds_vocabulary(std::string_view file_name) {
  static const Pattern kVocabulary(R"((tokenizer|vocab)\.json$|(vocab|tokens)\.txt$|.*\.(model|spm|tiktoken)$)");
  return kVocabulary.match(file_name).has_value();
}

bool is_incidental_setting(std::string_view file_name, std::string_view key) {
  // A tokenizer stores the arguments of its last call. In a model's configuration, "stride" and "padding" do matter.
  static const Pattern kOfTokenizer(R"((?x) (?:
        truncation | padding | (truncation|padding)_(side|strategy) | stride | model_max_length
      | pad_to_multiple_of | pad_token_type_id | chat_template | clean_up_tokenization_spaces
      ) $)");
  static const Pattern kIncidental(R"((?x) (?:
        _?name_or_path | _commit_hash | .*_file | is_local | local_files_only | auto_mapping | revision  # Its source
      | (torch_)?dtype | use_cache | gradient_checkpointing | _attn_implementation\w*          # How it was run
      | output_(attentions|hidden_states) | return_dict | inference_mode | unsloth_\w+
      | \w*(dropout | pdrop | layerdrop | drop_path | drop_rate)\w* | mask_(time|feature)_\w+  # How it was trained
      | initializer_range | problem_type | finetuning_task | label_smoothing
      | compile_config                                                                         # Keras's optimizer
      | optimization_step | decay | min_decay | update_after_step | use_ema_warmup | inv_gamma | power  # Diffusers' EMA
      | max_length                                                                             # A default of generation
      ) $)");
  return is_version_setting(key) || kIncidental.match(key) || (is_tokenizer_file(file_name) && kOfTokenizer.match(key));
}

Value essence_of_setting(std::string_view key, const Value& value) {
  if (key == "time_step_limit" && value.is_sequence()) {
    // Transformers 5 writes Mamba's open end as {"__float__": "Infinity"}.
    const Value limits = Value::list();
    for (const Value& limit : value.items())
      limits.push_back(limit["__float__"] == Value("Infinity") ? Value(HUGE_VAL) : limit);
    return limits;
  }
  if (key == "base_model_name_or_path" && value.is(Value::Kind::kString)) return without_suffix(value.str(), "/");
  // Starts such as "pissa" change the base model's weights too.
  if (key == "init_lora_weights" && value.str_or("gaussian") == "gaussian") return {};
  // PEFT writes these from a set.
  const bool is_set = key == "target_modules" || key == "exclude_modules" || key == "modules_to_save";
  if (!is_set || !value.is_sequence()) return value;
  std::vector<std::string> names;
  for (const Value& name : value.items()) names.push_back(name.str_or(""));
  std::ranges::sort(names);
  return Value::list_of(names);
}

namespace {

constexpr std::string_view kQuantisationSettings[] = {"quantization_config", "compression_config"};

constexpr std::string_view kSettingsForLoaders[] = {
    "architectures", "auto_map",     "tokenizer_class",  // A configuration that was saved alone has none
    "bos_token_id",  "eos_token_id",                     // The Trainer takes them from the tokenizer
    "bos_token",     "eos_token",    "quantization_config", "compression_config",  // They follow the tensors
};

constexpr std::string_view kSettingsOfTensors[] = {"architectures",      "model_type", "auto_map",
                                                   "is_encoder_decoder", "vocab_size", "tie_word_embeddings"};

/// A decoder that classifies does, and finds the padding by its configuration.
bool reads_token_before_padding(const Checkpoint& model) { return model.find("score.weight") != nullptr; }

/// Not one that says how the model was run or which of its classes was used, or that follows the tensors.
bool is_trainings_to_set(const std::string& key, const Value& config, const Checkpoint& model) {
  if (key == "problem_type") return true;
  if (key == "pad_token_id") return !keeps_padding_id(config, model);
  if (key == "is_decoder") return !config["is_encoder_decoder"].truthy();
  return !is_incidental_setting("config.json", key) && std::ranges::count(kSettingsOfTensors, key) == 0 &&
         std::ranges::count(kQuantisationSettings, key) == 0;
}

/// The configuration, and those of its towers, such as "text_config".
std::vector<Value> levels_of(const Value& config) {
  if (!config.is(Value::Kind::kMap)) return {};
  std::vector<Value> levels{config};
  for (const auto& [key, inner] : config.entries()) {
    if (key.str().ends_with("_config") && inner.is(Value::Kind::kMap)) levels.push_back(inner);
  }
  return levels;
}

void add_stated_blocks(const Value& settings, std::set<std::vector<std::int64_t>>& blocks) {
  // Transformers' own, and compressed-tensors'.
  if (settings["weight_block_size"].is_sequence()) blocks.insert(settings["weight_block_size"].integers());
  if (!settings["config_groups"].is(Value::Kind::kMap)) return;
  for (const auto& [name, group] : settings["config_groups"].entries()) {
    const Value& block = group["weights"]["block_structure"];
    if (block.is_sequence()) blocks.insert(block.integers());
  }
}

}  // namespace

Value with_trained_settings(const Value& config, const Value& changes, const Checkpoint& model) {
  Value result = config.shallow_copy();
  // The training may have loaded the language model alone.
  if (const Value& tower = config["text_config"]; !changes["model_type"].is_null() &&
                                                  changes["model_type"] != config["model_type"] &&
                                                  changes["model_type"] == tower["model_type"]) {
    result.set("text_config", with_trained_settings(tower, changes, model));
    return result;
  }
  for (const auto& [name, value] : changes.entries()) {
    const std::string& key = name.str();
    if (value == config[key] || !is_trainings_to_set(key, config, model)) continue;
    if (key == "rope_parameters") {
      set_rope(result, value);
    } else if (!key.ends_with("_config") || !value.is(Value::Kind::kMap)) {
      result.set(key, value);
    } else if (config[key].is(Value::Kind::kMap)) {
      result.set(key, with_trained_settings(config[key], value, model));
    } else if (key == "text_config") {
      // An older file has these at the top, and its loader would take a part of a tower for the whole.
      result = with_trained_settings(result, value, model);
    }
  }
  return result;
}

bool keeps_padding_id(const Value& config, const Checkpoint& model) {
  const bool has_one = !config["pad_token_id"].is_null() || !config["text_config"]["pad_token_id"].is_null();
  return has_one && !reads_token_before_padding(model);
}

std::vector<std::string> settings_of_padding(const Checkpoint& model) {
  if (reads_token_before_padding(model)) return {};
  // RoBERTa and its like count their positions from the padding's id.
  const auto holds_positions = [](const Tensor& tensor) { return tensor.name.ends_with("position_embeddings.weight"); };
  if (std::ranges::any_of(model.tensors, holds_positions)) return {"pad_token"};
  return {"pad_token", "pad_token_id"};
}

std::vector<std::string> settings_for_loaders(const Checkpoint& model) {
  std::vector<std::string> settings = settings_of_padding(model);
  settings.insert(settings.end(), std::begin(kSettingsForLoaders), std::end(kSettingsForLoaders));
  return settings;
}

StatedQuantisation stated_quantisation(const Value& config) {
  StatedQuantisation stated;
  std::set<std::vector<std::int64_t>> blocks;
  for (const Value& level : levels_of(config)) {
    for (const std::string_view key : kQuantisationSettings) {
      if (level[key].is_null()) continue;
      stated.is_stated = true;
      if (!level[key]["transform_config"]["config_groups"].is_null()) stated.has_transforms = true;
      add_stated_blocks(level[key], blocks);
    }
  }
  if (blocks.size() == 1) stated.block = *blocks.begin();
  return stated;
}

bool remove_quantisation(const Value& config) {
  const bool is_stated = stated_quantisation(config).is_stated;
  for (const Value& level : levels_of(config)) {
    for (const std::string_view key : kQuantisationSettings) level.erase(key);
  }
  return is_stated;
}

}  // namespace tensorkeep
