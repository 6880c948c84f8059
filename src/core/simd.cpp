#include "core/simd.h"

#include <cstdlib>
#include <string_view>

#include "core/platform.h"

namespace tensorkeep {
namespace {

Simd detect() {
  const char* setting = std::getenv("TENSORKEEP_SIMD");
  const std::string_view cap = setting ? setting : "";
  if (cap == "portable") return Simd::kPortable;
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2")) return Simd::kPortable;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 && cap != "avx2" ? Simd::kAvx512 : Simd::kAvx2;
#else
  return platform::has_arm_crc() ? Simd::kNeon : Simd::kPortable;
#endif
}

}  // namespace

Simd simd_level() {
  static const Simd kLevel = detect();
  return kLevel;
}

}  // namespace tensorkeep
