#include "tensorkeep/ops/statistics.h"

#include <array>
#include <mutex>

#include "core/numbers.h"
#include "core/simd.h"
#include "io/sha256.h"
#include "tensorkeep/core/error.h"
#include "tensorkeep/core/parallel.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kValuesAtOnce = 2048;

Statistics statistics_of(std::span<const double> values) {
  Statistics result;
  double sum = 0;
  for (const double value : values) {
    if (std::isfinite(value)) {
      ++result.finite;
      sum += value;
      result.min = std::min(result.min, value);
      result.max = std::max(result.max, value);
    } else if (std::isnan(value)) {
      ++result.nan;
    } else {
      ++(value > 0 ? result.positive_infinity : result.negative_infinity);
    }
  }
  if (result.finite > 0) result.mean = sum / static_cast<double>(result.finite);
  for (const double value : values) {
    if (std::isfinite(value)) result.squared_deviations += (value - result.mean) * (value - result.mean);
  }
  return result;
}

void add_block(DType dtype, ByteView bytes, bool moments, Statistics& total) {
  if (!can_widen(dtype)) return;
  const std::size_t count = bytes.size() / size_of(dtype);
  if (!moments && all_finite(dtype, bytes.data(), count)) return;
  std::array<double, kValuesAtOnce> values;
  for_each_block(count, values.size(), [&](std::uint64_t at, std::size_t size) {
    widen(dtype, &bytes[at * size_of(dtype)], size, values.data());
    total.merge(statistics_of(std::span(values).first(size)));
  });
}

std::string hash_of(const std::vector<std::string>& strings) {
  Sha256 hash;
  for (const std::string& string : strings) {
    const std::uint64_t size = string.size();
    hash.update(std::as_bytes(std::span(&size, 1)));
    hash.update(bytes_of(string));
  }
  return hash.finish();
}

/// Sums run in this many independent lanes, which lets the compiler use vectors without changing the result.
constexpr std::size_t kLanes = 16;

template <class T>
Distance finite_distance(const T* a, const T* b, std::size_t count, Tolerance tolerance) {
  using Lanes = std::array<double, kLanes>;
  Lanes differing{};
  Lanes largest{};
  Lanes change{};
  Lanes size{};
  const auto step = [&](std::size_t i, std::size_t lane) {
    const double x = a[i];
    const double y = b[i];
    const double gap = std::fabs(x - y);
    differing[lane] += gap > tolerance.absolute + tolerance.relative * std::fabs(y) ? 1.0 : 0.0;
    largest[lane] = gap > largest[lane] ? gap : largest[lane];
    change[lane] += gap * gap;
    size[lane] += x * x;
  };
  std::size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 1
    for (std::size_t lane = 0; lane < kLanes; ++lane) step(i + lane, lane);
  }
  for (; i < count; ++i) step(i, 0);
  Distance result;
  for (std::size_t lane = 0; lane < kLanes; ++lane)
    result.merge({static_cast<std::uint64_t>(differing[lane]), largest[lane], change[lane], size[lane]});
  return result;
}

template <class T>
Distance any_distance(const T* a, const T* b, std::size_t count, Tolerance tolerance) {
  const Distance quick = vectorised([=] { return finite_distance(a, b, count, tolerance); });
  if (std::isfinite(quick.squared_change)) return quick;
  Distance result;
  for (std::size_t i = 0; i < count; ++i) {
    if (std::isfinite(a[i]) && std::isfinite(b[i])) {
      result.merge(finite_distance(a + i, b + i, 1, tolerance));
    } else if (a[i] != b[i] && !(std::isnan(a[i]) && std::isnan(b[i]))) {
      result.merge({1, HUGE_VAL, HUGE_VAL, 0});
    }
  }
  return result;
}

}  // namespace

void Statistics::merge(const Statistics& other) {
  if (other.finite > 0) {
    const double share = static_cast<double>(other.finite) / static_cast<double>(finite + other.finite);
    const double shift = other.mean - mean;
    squared_deviations += other.squared_deviations + shift * shift * share * static_cast<double>(finite);
    mean += shift * share;
  }
  finite += other.finite;
  nan += other.nan;
  positive_infinity += other.positive_infinity;
  negative_infinity += other.negative_infinity;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
}

void Distance::merge(const Distance& other) {
  differing += other.differing;
  largest = std::max(largest, other.largest);
  squared_change += other.squared_change;
  squared_size += other.squared_size;
}

Distance distance(const double* a, const double* b, std::size_t count, Tolerance tolerance) {
  return any_distance(a, b, count, tolerance);
}

Distance distance(const float* a, const float* b, std::size_t count, Tolerance tolerance) {
  return any_distance(a, b, count, tolerance);
}

std::vector<TensorScan> scan(const Checkpoint& checkpoint, const ScanOptions& options, const Observer& observer) {
  const auto& tensors = checkpoint.tensors;
  const std::vector<std::size_t> ties = checkpoint.ties();
  std::vector<TensorScan> results(tensors.size());
  std::vector<Sha256> hashes(options.hash ? tensors.size() : 0);
  std::vector<Workload> workloads;
  workloads.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    workloads.push_back(
        {ties[i] == i ? tensors[i].source->size() : 0, options.hash ? Access::kInOrder : tensors[i].source->access()});
  }
  std::mutex mutex;
  const auto guarded = [&](std::size_t i, const auto& action) {
    try {
      action();
    } catch (const DamagedError& error) {
      if (!options.keep_going) throw;
      const std::scoped_lock lock(mutex);
      results[i].damage = error.what();
    }
  };
  for_each_range(workloads, observer, [&](std::size_t i, std::uint64_t offset, std::size_t size) {
    const Source& source = *tensors[i].source;
    const Buffer block(source.access() == Access::kLargeBlocks ? size : std::min(size, kBlockBytes));
    Statistics part;
    guarded(i, [&] {
      for_each_block(size, block.size(), [&](std::uint64_t at, std::size_t count) {
        source.read(offset + at, block.first(count));
        if (options.hash) hashes[i].update(block.first(count));
        add_block(component_of(tensors[i].dtype), block.first(count), options.moments, part);
      });
    });
    const std::scoped_lock lock(mutex);
    results[i].statistics.merge(part);
  });
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (options.hash) results[i].sha256 = hashes[i].finish();
    if (ties[i] != i) results[i] = results[ties[i]];
    guarded(i, [&] {
      tensors[i].source->verify();
      if (tensors[i].strings) results[i].sha256 = hash_of(tensors[i].strings());
    });
  }
  return results;
}

}  // namespace tensorkeep
