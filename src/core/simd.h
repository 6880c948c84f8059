#pragma once

#include <cstdint>

namespace tensorkeep {

/// Every 64-bit Arm has NEON, so there the plain loops are vectorised too, and kNeon adds only the CRC instructions.
enum class Simd : std::uint8_t { kPortable, kNeon, kAvx2, kAvx512 };

/// The best that this processor has, or less if TENSORKEEP_SIMD is "portable" or "avx2". All give the same bits.
Simd simd_level();

namespace detail {
template <class Loop>
[[gnu::flatten]] auto run_baseline(const Loop& loop) {
  return loop();
}

#if defined(__x86_64__)
template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] auto run_avx2(const Loop& loop) {
  return loop();
}

template <class Loop>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl"), gnu::flatten]] auto run_avx512(const Loop& loop) {
  return loop();
}
#endif
}  // namespace detail

/// Returns `loop()`, compiled once for each level and chosen at run time. `loop` should capture by value.
template <class Loop>
auto vectorised(const Loop& loop) {
#if defined(__x86_64__)
  if (simd_level() == Simd::kAvx512) return detail::run_avx512(loop);
  if (simd_level() == Simd::kAvx2) return detail::run_avx2(loop);
#endif
  return detail::run_baseline(loop);
}

}  // namespace tensorkeep
