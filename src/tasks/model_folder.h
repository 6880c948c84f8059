#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/output.h"
#include "tensorkeep/core/checkpoint.h"

// What `from_pretrained` needs of a folder besides the weights.

namespace tensorkeep {

/// The folder of a Hugging Face model that the checkpoint was read from, if it was.
std::optional<std::string> model_folder(const Checkpoint& checkpoint, FileSystem& fs);

/// Puts the configuration and the tokenizer at the front of `plan`, and returns their names. Those that `to` already
/// holds are left alone, so that replacing the weights by others of the same model is one atomic step.
std::vector<std::string> add_companions(const Checkpoint& checkpoint, const std::string& from, const std::string& to,
                                        OutputPlan& plan, FileSystem& fs);

/// Transformers 4 takes a file with no metadata for PyTorch's, but refuses one whose metadata has no "format".
void name_framework(Checkpoint& checkpoint);

}  // namespace tensorkeep
