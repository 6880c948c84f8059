#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/observer.h"

namespace tensorkeep {

/// Of a tensor's finite values. The parts of a complex number count as two.
struct Statistics {
  std::uint64_t finite = 0;
  std::uint64_t nan = 0;
  std::uint64_t positive_infinity = 0;
  std::uint64_t negative_infinity = 0;
  double min = HUGE_VAL;
  double max = -HUGE_VAL;
  double mean = 0;
  double squared_deviations = 0;

  double deviation() const { return std::sqrt(squared_deviations / static_cast<double>(finite)); }
  void merge(const Statistics& other);
};

struct ScanOptions {
  bool hash = false;
  /// Without this, only NaN and infinities are counted, which is much faster.
  bool moments = false;
  /// Records damage, rather than throwing at the first.
  bool keep_going = false;
};

struct TensorScan {
  /// Of the little-endian, C-order bytes. Each element of a text tensor counts as an 8-byte length and its bytes.
  std::string sha256;
  Statistics statistics;
  std::string damage;
};

/// Reads and verifies every tensor, on all cores.
std::vector<TensorScan> scan(const Checkpoint& checkpoint, const ScanOptions& options, const Observer& observer = {});

/// Reads all of the checkpoint.
bool has_nan_weights(const Checkpoint& checkpoint, const Observer& observer = {});

/// The model's weights of shape [0], as DeepSpeed's ZeRO-3 leaves them. A full model's dummy parameter is not one.
std::vector<std::string> empty_weights(const Checkpoint& checkpoint);
/// Throws Error if there are any. `verb` completes "so it cannot be ...".
void require_full_weights(const Checkpoint& checkpoint, std::string_view verb);

/// How two runs of numbers differ. NaN equals NaN.
struct Distance {
  std::uint64_t differing = 0;  ///< Elements for which |a - b| > atol + rtol |b|.
  double largest = 0;           ///< Infinite if only one of a pair is finite.
  double squared_change = 0;
  double squared_size = 0;  ///< Of the first.

  /// The norm of the change over the norm of the first.
  double relative() const { return squared_change == 0 ? 0 : std::sqrt(squared_change / squared_size); }
  void merge(const Distance& other);
};

struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

Distance distance(const double* a, const double* b, std::size_t count, Tolerance tolerance);
/// The same, for float32 elements as they are stored.
Distance distance(const float* a, const float* b, std::size_t count, Tolerance tolerance);

}  // namespace tensorkeep
