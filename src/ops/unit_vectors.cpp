#include "ops/unit_vectors.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/numbers.h"

namespace tensorkeep {
namespace {

std::vector<double> as_doubles(const Tensor& tensor) {
  const std::string stored = read_all(*tensor.source);
  std::vector<double> values(tensor.count());
  widen(tensor.dtype, bytes_of(stored).data(), values.size(), values.data());
  return values;
}

double dot_product(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// A singular vector is as good as its negative, so two trainings may have found opposite ones, which would cancel.
std::vector<double> aligned_mean(const std::vector<std::vector<double>>& vectors, const std::vector<double>& weights,
                                 const std::vector<double>& reference) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  std::vector<double> sums(reference.size());
  for (std::size_t i = 0; i < vectors.size(); ++i) {
    const double sign = dot_product(vectors[i], reference) < 0 ? -1 : 1;
    for (std::size_t k = 0; k < sums.size(); ++k) sums[k] += sign * weights[i] * vectors[i][k];
  }
  for (double& sum : sums) sum /= total;
  return sums;
}

}  // namespace

SourcePtr mean_direction(const Tensor& plain_mean, std::vector<Tensor> inputs, std::vector<double> weights,
                         std::size_t newest) {
  auto compute = [plain = plain_mean.source, dtype = plain_mean.dtype, inputs = std::move(inputs),
                  weights = std::move(weights), newest] {
    std::string result = read_all(*plain);
    std::vector<std::vector<double>> vectors(inputs.size());
    std::ranges::transform(inputs, vectors.begin(), as_doubles);
    // The mean of equal vectors keeps their bits.
    if (std::ranges::count(vectors, vectors[newest]) == std::ssize(vectors)) return result;
    std::vector<double> direction = aligned_mean(vectors, weights, vectors[newest]);
    if (dot_product(direction, direction) == 0) direction = vectors[newest];
    const double length = std::sqrt(dot_product(direction, direction));
    if (length > 0 && std::isfinite(length))
      narrow(direction.data(), direction.size(), length, dtype, reinterpret_cast<std::byte*>(result.data()));
    return result;
  };
  return decoded_source(plain_mean.source->size(), std::move(compute), plain_mean.source);
}

}  // namespace tensorkeep
