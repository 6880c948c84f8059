#pragma once

#include <cstdint>

#include "containers/pickle_opcodes.h"
#include "core/limits.h"
#include "io/cursor.h"

// How large a pickle is, told without building it.

namespace tensorkeep::pickle {

struct Size {
  std::uint64_t bytes = 0;
  std::uint64_t opcodes = 0;
  std::uint64_t values = 0;
  std::uint64_t containers = 0;

  /// Throws Error for the one that is over its limit.
  void check() const {
    if (bytes > limits::kDocumentBytes || opcodes > limits::kPickleOpcodes || values > limits::kValues ||
        containers > limits::kPickleContainers)
      refuse();
  }

 private:
  [[noreturn]] void refuse() const;
};

/// Steps over what follows an opcode.
void skip_argument(Op op, Cursor& in);

/// Reads the pickle through and keeps nothing, unless it is too short to be over a limit. Throws Error if it is over
/// one. Damage is left for the reader to describe.
void check_size(Cursor pickle);

}  // namespace tensorkeep::pickle
