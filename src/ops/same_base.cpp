#include "ops/same_base.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "containers/json.h"
#include "conventions/base_models.h"
#include "conventions/peft_settings.h"
#include "core/numbers.h"
#include "ops/base_index.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// No more than share a scale in the smallest blocks of a quantisation.
constexpr std::int64_t kElementsOfBaseSample = 16;
/// A step of bfloat16, and one of float16 near zero. A float32 weight may have passed through either.
constexpr double kRelativeRounding = 1.0 / 128;
constexpr double kAbsoluteRounding = 1e-7;
/// Four bits leave a weight about a tenth off, and one from another start is 1.4 off.
constexpr double kMostQuantisationError = 0.7;

struct BaseSample {
  std::string name;
  Shape shape;
  std::vector<double> values;
};

bool is_plainly_less(double a, double b) {
  return b - a > kRelativeRounding * std::max(std::fabs(a), std::fabs(b)) + kAbsoluteRounding;
}

bool differ_only_by_rounding(std::span<const double> first, std::span<const double> second) {
  return std::ranges::equal(first, second,
                            [](double a, double b) { return !is_plainly_less(a, b) && !is_plainly_less(b, a); });
}

/// Quantising moves elements as far as a fine-tuning does, but makes none pass another of its block.
bool are_in_one_order(std::span<const double> first, std::span<const double> second) {
  for (std::size_t i = 0; i < first.size(); ++i) {
    for (std::size_t j = 0; j < first.size(); ++j) {
      if (is_plainly_less(first[i], first[j]) && is_plainly_less(second[j], second[i])) return false;
    }
  }
  return true;
}

bool are_within_quantisation_error(std::span<const double> first, std::span<const double> second) {
  double apart = 0;
  double first_length = 0;
  double second_length = 0;
  for (std::size_t i = 0; i < first.size(); ++i) {
    apart = std::hypot(apart, first[i] - second[i]);
    first_length = std::hypot(first_length, first[i]);
    second_length = std::hypot(second_length, second[i]);
  }
  // Beside an outlier, all of them may be rounded to zero.
  if (first_length == 0 || second_length == 0) return true;
  return apart <= kMostQuantisationError * std::max(first_length, second_length);
}

bool can_be_sampled(const Tensor& tensor) {
  return is_float(tensor.dtype) && can_widen(tensor.dtype) && tensor.kind == TensorKind::kWeight &&
         !tensor.shape.empty() && tensor.count() > 0;
}

std::vector<double> start_of_first_row(const Tensor& tensor) {
  std::vector<double> values(std::min(tensor.shape.back(), kElementsOfBaseSample));
  const std::string bytes = read_range(*tensor.source, 0, values.size() * size_of(tensor.dtype));
  widen(tensor.dtype, bytes_of(bytes).data(), values.size(), values.data());
  return values;
}

std::vector<BaseSample> samples_of_base(const Checkpoint& file, const Adapter& adapter) {
  std::vector<BaseSample> samples;
  const auto tensors = file.by_name();
  for (const ReplacedWeight& weight : adapter.replacements) {
    const Tensor& tensor = *tensors.at(weight.tensor);
    if (weight.is_frozen && can_be_sampled(tensor))
      samples.push_back({weight.name, tensor.shape, start_of_first_row(tensor)});
  }
  const auto recorded = file.metadata.find(std::string(kBaseRecord));
  if (recorded == file.metadata.end()) return samples;
  with_context(text("{}: {}", file.path, kBaseRecord), [&] {
    const Value record = parse_json(recorded->second);
    for (const auto& [name, weight] : record["weights"].entries()) {
      BaseSample sample{name.str(), weight["shape"].integers(), {}};
      for (const Value& value : weight["start"].items()) sample.values.push_back(value.number());
      samples.push_back(std::move(sample));
    }
  });
  return samples;
}

/// A name that may mean several weights shows nothing.
std::optional<std::size_t> certain_place(const BaseIndex& index, const std::string& name) {
  try {
    return index.find(name);
  } catch (const MismatchError&) {
    return std::nullopt;
  }
}

}  // namespace

bool may_be_one_weight(std::span<const double> first, std::span<const double> second, bool is_matrix) {
  if (first.size() != second.size()) return false;
  if (differ_only_by_rounding(first, second)) return true;
  return is_matrix && are_in_one_order(first, second) && are_within_quantisation_error(first, second);
}

std::string weight_of_another_base(const Checkpoint& base, const Checkpoint& file, const Adapter& adapter) {
  const std::vector<BaseSample> samples = samples_of_base(file, adapter);
  if (samples.empty()) return "";
  BaseIndex index(base);
  // The layers show by which prefixes the names differ.
  for (const LoraLayer& layer : adapter.layers) {
    for (const std::string& name : weight_names_of(layer.module)) {
      if (index.find_adapted(name)) break;
    }
  }
  // Its blocks may have been of any shape.
  const bool was_in_codes = base.was_dequantised || file.was_dequantised;
  for (const BaseSample& sample : samples) {
    const auto place = certain_place(index, sample.name);
    if (!place) continue;
    const Tensor& weight = base.tensors[*place];
    if (weight.shape != sample.shape || !can_be_sampled(weight)) continue;
    const std::vector<double> values = start_of_first_row(weight);
    if (values.size() != sample.values.size() || may_be_one_weight(values, sample.values, weight.shape.size() > 1))
      continue;
    if (!was_in_codes || !are_within_quantisation_error(values, sample.values)) return weight.name;
  }
  return "";
}

}  // namespace tensorkeep
