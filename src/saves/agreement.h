#pragma once

#include <string>
#include <vector>

#include "facts/save.h"
#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// Throws MismatchError, naming the setting, if the configurations or tokenizers of two saves differ in a way that
/// changes what the weights of `parts` mean. `may_differ` names settings and files that the user lets pass.
void require_same_configuration(const Save& newest, const Save& other, const std::vector<std::string>& parts,
                                const std::vector<std::string>& may_differ, const Context& context);

/// The same for two values of a file of that name. The paths are for the message.
void require_same_settings(std::string_view name, const std::string& our_path, const Value& ours,
                           const std::string& their_path, const Value& theirs,
                           const std::vector<std::string>& may_differ, const Context& context);

/// The same for the tokens' ids alone. All else in a tokenizer changes its form when it is loaded and saved again.
void require_same_vocabulary(const Save& ours, const Save& theirs, const std::vector<std::string>& may_differ,
                             const Context& context);

/// The same for what a model's own file says of it, such as the vocabulary in a .nemo archive.
void require_same_origin(const Checkpoint& ours, const Checkpoint& theirs);

}  // namespace tensorkeep
