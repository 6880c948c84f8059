#pragma once

#include <optional>
#include <vector>

#include "facts/save.h"
#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/file_system.h"

// An output that takes its side files from a base's folder still needs the tokenizer that it was trained with: that
// may have more tokens, a chat template, or another token to end on.

namespace tensorkeep {

/// The save with only its tokenizer, chat template and settings of generation. Nothing if it has no vocabulary.
std::optional<Save> tokenizer_in(Save save);
/// The same, but nothing for a vocabulary without settings: of a model with the base's tokens, that says nothing new.
std::optional<Save> whole_tokenizer_in(const Save& save);
/// What stands for the tokenizer of a save that has none, as Whisper's often has not.
std::optional<Save> generation_settings_in(Save save);

/// The sources of an output's side files: `base`, with `tokenizer` in the place of its own. Where that has other
/// special tokens, `model` gets configurations with their ids, as the Trainer makes them before it trains.
std::vector<Save> with_trained_tokenizer(Save base, Save tokenizer, Checkpoint& model, const Context& context);

}  // namespace tensorkeep
