#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/value.h"

// Which side files, and which settings in them, say what a model's weights mean.

namespace tensorkeep {

/// Whether weights that were trained with one version of this file are wrong with another: a model's configuration, a
/// tokenizer, a feature extractor. Not so "generation_config.json" or "README.md".
bool defines_model(std::string_view file_name);

/// The files of one tokenizer go together, and at least one of them has its tokens.
bool is_tokenizer_file(std::string_view file_name);
bool holds_vocabulary(std::string_view file_name);
/// Whether it holds, in an older form, what "tokenizer.json" does.
inline bool is_other_form_of_vocabulary(std::string_view file_name) {
  return (holds_vocabulary(file_name) && file_name != "tokenizer.json") || file_name == "merges.txt";
}
inline constexpr const char* kTokenizerSettingsFile = "tokenizer_config.json";
/// A tokenizer's files, and the chat template.
inline bool describes_tokens(std::string_view file_name) {
  return is_tokenizer_file(file_name) || file_name.starts_with("chat_template.");
}

/// Whether a setting can differ between saves of one model without changing what its weights mean.
bool is_incidental_setting(std::string_view file_name, std::string_view key);
/// Whether a setting says which version of a library wrote the file.
bool is_version_setting(std::string_view key);

/// A setting's value without what is accidental in it: the order of a set, or how an adapter was started.
Value essence_of_setting(std::string_view key, const Value& value);

/// A copy of a base's `config` with the `changes` that a training made, but for those that say how it was run, or that
/// follow the tensors of `model`.
Value with_trained_settings(const Value& config, const Value& changes, const Checkpoint& model);

/// Whether `model` must keep the id for padding that `config` has. Its layers were built with that, whatever a training
/// set later, and some count their positions from it.
bool keeps_padding_id(const Value& config, const Checkpoint& model);
/// Those that name the token for padding, which most fine-tunes set; but none that changes what this model computes.
std::vector<std::string> settings_of_padding(const Checkpoint& model);
/// Those, and the others that only tell a loader or a generation what to do, and leave the model's function alone.
std::vector<std::string> settings_for_loaders(const Checkpoint& model);

/// What a "config.json" says of the codes that its loader is to expect.
struct StatedQuantisation {
  bool is_stated = false;
  /// The shape of the blocks of weights that share a scale. Empty if it is not given, or not the same for all.
  std::vector<std::int64_t> block;
  /// Whether the loader must rotate the activations, without which the weights are another model's.
  bool has_transforms = false;
};
StatedQuantisation stated_quantisation(const Value& config);
/// Returns whether it had any such setting.
bool remove_quantisation(const Value& config);
/// Whether a side file only describes codes.
inline bool describes_quantisation(std::string_view name) {
  return name == "hf_quant_config.json" || name == "quantize_config.json";
}

/// The settings of "config.json" that say in which dtype to load the weights.
inline constexpr std::string_view kDtypeSettings[] = {"dtype", "torch_dtype"};

}  // namespace tensorkeep
