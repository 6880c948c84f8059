#pragma once

#include "tensorkeep/core/value.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// The settings of `transcribe`, with what the JSON file that "config" names adds to them in Athena's words.
/// Throws Error for a setting of inference, features or text that cannot be honoured.
Value with_athena_config(const Value& settings, const Context& context);

/// The same for `synthesize`. It also sets "manifest", the table of sentences, and "output".
Value with_athena_voice_config(const Value& settings, const Context& context);

}  // namespace tensorkeep
