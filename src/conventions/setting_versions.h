#pragma once

#include "tensorkeep/core/value.h"

// The settings that Transformers has moved or renamed between its versions.

namespace tensorkeep {

/// A copy of `settings`, in which those that have moved between versions of Transformers lie where `other` has them.
/// Both are maps.
Value with_settings_placed_like(const Value& settings, const Value& other);

/// Gives `config` RoPE's `parameters`. A file of Transformers 4 stays one that it can read, unless they are given for
/// each kind of layer.
void set_rope(const Value& config, const Value& parameters);

}  // namespace tensorkeep
