#pragma once

#include <string>
#include <vector>

#include "facts/save.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// Throws MismatchError, naming the setting, if the configurations or tokenizers of two saves differ in a way that
/// changes what the weights of `parts` mean. `may_differ` names settings and files that the user lets pass.
void require_same_configuration(const Save& newest, const Save& other, const std::vector<std::string>& parts,
                                const std::vector<std::string>& may_differ, const Context& context);

}  // namespace tensorkeep
