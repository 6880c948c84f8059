#include "tensorkeep/ops/compare.h"

#include <array>
#include <mutex>

#include "core/numbers.h"
#include "ops/names.h"
#include "tensorkeep/core/parallel.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kPairsAtOnce = 1024;

std::vector<std::string> names_of(const Checkpoint& checkpoint) {
  std::vector<std::string> names;
  names.reserve(checkpoint.tensors.size());
  for (const Tensor& tensor : checkpoint.tensors) names.push_back(tensor.name);
  return names;
}

bool has_numbers(const Tensor& tensor) { return can_widen(component_of(tensor.dtype)); }

bool can_compare(const Tensor& a, const Tensor& b) {
  const auto is_complex = [](const Tensor& tensor) { return kind_of(tensor.dtype) == DTypeKind::kComplex; };
  return a.shape == b.shape &&
         (a.dtype == b.dtype || (has_numbers(a) && has_numbers(b) && is_complex(a) == is_complex(b)));
}

/// The size of what is compared one by one: a number, or a byte of a packed type.
std::size_t unit_of(const Tensor& tensor) { return has_numbers(tensor) ? size_of(component_of(tensor.dtype)) : 1; }

Distance unequal(std::uint64_t count) { return count ? Distance{count, HUGE_VAL, HUGE_VAL, 0} : Distance(); }

Distance compare_block(const TensorPair& pair, const Buffer& a, const Buffer& b, std::size_t count,
                       Tolerance tolerance) {
  const DType a_type = component_of(pair.first.dtype);
  const DType b_type = component_of(pair.second.dtype);
  if (!has_numbers(pair.first)) return unequal(std::memcmp(a.data(), b.data(), count) != 0);
  if (a_type == DType::kFloat32 && b_type == DType::kFloat32)
    return distance(a.as<float>(), b.as<float>(), count, tolerance);
  Distance total;
  std::array<double, kPairsAtOnce> x;
  std::array<double, kPairsAtOnce> y;
  for_each_block(count, kPairsAtOnce, [&](std::uint64_t at, std::size_t size) {
    widen(a_type, a.data() + at * size_of(a_type), size, x.data());
    widen(b_type, b.data() + at * size_of(b_type), size, y.data());
    total.merge(distance(x.data(), y.data(), size, tolerance));
    if (!is_integer(a_type) || !is_integer(b_type) || size_of(a_type) != 8 || size_of(b_type) != 8) return;
    // Beyond 2^53, different integers may be the same double.
    for (std::size_t i = 0; i < size; ++i) {
      const std::uint64_t p = a.as<std::uint64_t>()[at + i];
      const std::uint64_t q = b.as<std::uint64_t>()[at + i];
      const auto gap = static_cast<double>(std::min(p - q, q - p));
      if (x[i] == y[i])
        total.merge({gap > tolerance.absolute + tolerance.relative * std::fabs(y[i]), gap, gap * gap, 0});
    }
  });
  return total;
}

void measure(std::vector<TensorPair>& pairs, Tolerance tolerance, const Observer& observer) {
  std::vector<Workload> workloads;
  workloads.reserve(pairs.size());
  for (const TensorPair& pair : pairs) {
    workloads.push_back({pair.comparable ? pair.first.source->size() : 0,
                         std::max(pair.first.source->access(), pair.second.source->access())});
  }
  std::mutex mutex;
  for_each_range(workloads, observer, [&](std::size_t i, std::uint64_t offset, std::size_t size) {
    TensorPair& pair = pairs[i];
    const std::size_t a_unit = unit_of(pair.first);
    const std::size_t b_unit = unit_of(pair.second);
    const std::size_t block =
        (workloads[i].access == Access::kLargeBlocks ? size : std::min(size, kBlockBytes)) / a_unit;
    const Buffer a(block * a_unit);
    const Buffer b(block * b_unit);
    Distance part;
    for_each_block(size / a_unit, block, [&](std::uint64_t at, std::size_t count) {
      pair.first.source->read((offset / a_unit + at) * a_unit, a.first(count * a_unit));
      pair.second.source->read((offset / a_unit + at) * b_unit, b.first(count * b_unit));
      part.merge(compare_block(pair, a, b, count, tolerance));
    });
    const std::scoped_lock lock(mutex);
    pair.distance.merge(part);
  });
  for (TensorPair& pair : pairs) {
    if (!pair.comparable) continue;
    pair.first.source->verify();
    pair.second.source->verify();
    if (pair.first.strings) pair.distance = unequal(pair.first.strings() != pair.second.strings());
  }
}

}  // namespace

bool Comparison::same() const {
  return only_in_first.empty() && only_in_second.empty() && std::ranges::none_of(pairs, &TensorPair::differs);
}

Comparison compare(const Checkpoint& first, const Checkpoint& second, Tolerance tolerance, const Observer& observer) {
  NameMatch match = match_names(names_of(first), names_of(second));
  Comparison result{.explanations = std::move(match.explanations)};
  std::vector<bool> paired(second.tensors.size());
  for (std::size_t i = 0; i < first.tensors.size(); ++i) {
    const Tensor& tensor = first.tensors[i];
    if (const auto partner = match.partner[i]) {
      paired[*partner] = true;
      result.pairs.push_back({tensor, second.tensors[*partner], can_compare(tensor, second.tensors[*partner])});
    } else {
      result.only_in_first.push_back(tensor.name);
    }
  }
  for (std::size_t i = 0; i < paired.size(); ++i) {
    if (!paired[i]) result.only_in_second.push_back(second.tensors[i].name);
  }
  measure(result.pairs, tolerance, observer);
  std::ranges::stable_sort(result.pairs, std::greater(), [](const TensorPair& pair) {
    const double change = pair.distance.relative();
    return std::tuple(!pair.comparable, pair.differs(), std::isnan(change) ? HUGE_VAL : change);
  });
  return result;
}

}  // namespace tensorkeep
