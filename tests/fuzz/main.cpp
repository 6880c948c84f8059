#include <cstdint>
#include <cstdlib>

#include "targets.h"

/// TENSORKEEP_FUZZ_TARGET chooses the parser. tests/fuzz/run.py sets it.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const char* const kTarget = std::getenv("TENSORKEEP_FUZZ_TARGET");
  tensorkeep::fuzz::run(kTarget ? kTarget : "", {reinterpret_cast<const char*>(data), size});
  return 0;
}
