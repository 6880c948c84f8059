#pragma once

#include <string_view>

#include "tensorkeep/core/value.h"

// Which side files, and which settings in them, say what a model's weights mean.

namespace tensorkeep {

/// Whether weights that were trained with one version of this file are wrong with another: a model's configuration, a
/// tokenizer, a feature extractor. Not so "generation_config.json" or "README.md".
bool defines_model(std::string_view file_name);

/// The files of one tokenizer go together, and at least one of them has its tokens.
bool is_tokenizer_file(std::string_view file_name);
bool holds_vocabulary(std::string_view file_name);

/// Whether a setting can differ between saves of one model without changing what its weights mean.
bool is_incidental_setting(std::string_view file_name, std::string_view key);
/// Whether a setting says which version of a library wrote the file.
bool is_version_setting(std::string_view key);

/// A setting's value without what is accidental in it: the order of a set, or how an adapter was started.
Value essence_of_setting(std::string_view key, const Value& value);

/// The setting of "config.json" that makes a loader expect codes and scales.
inline constexpr std::string_view kQuantisationSetting = "quantization_config";
/// The shape of the blocks of weights that share a scale. Empty if `config` does not give it.
std::vector<std::int64_t> stated_scale_block(const Value& config);

/// The settings of "config.json" that say in which dtype to load the weights.
inline constexpr std::string_view kDtypeSettings[] = {"dtype", "torch_dtype"};

}  // namespace tensorkeep
