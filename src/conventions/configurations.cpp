#include "conventions/configurations.h"

#include <algorithm>
#include <set>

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
