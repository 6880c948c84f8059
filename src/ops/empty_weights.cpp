#include "conventions/tensor_facts.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/statistics.h"

namespace tensorkeep {
namespace {

std::vector<std::string> placeholders_in(const Checkpoint& checkpoint) {
  std::vector<std::string> names;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.role == Role::kModel && tensor.kind == TensorKind::kPlaceholder) names.push_back(tensor.name);
  }
  return names;
}

}  // namespace

bool has_nan_weights(const Checkpoint& checkpoint, const Observer& observer) {
  const auto scans = scan(checkpoint, {}, observer);
  for (std::size_t i = 0; i < scans.size(); ++i) {
    if (checkpoint.tensors[i].role == Role::kModel && scans[i].statistics.nan > 0) return true;
  }
  return false;
}

std::vector<std::string> empty_weights(const Checkpoint& checkpoint) {
  if (has_facts(checkpoint)) return placeholders_in(checkpoint);
  Checkpoint examined = checkpoint;
  decide_facts(examined);
  return placeholders_in(examined);
}

void require_full_weights(const Checkpoint& checkpoint, std::string_view verb) {
  const std::vector<std::string> empty = empty_weights(checkpoint);
  if (empty.empty()) return;
  fail(
      "{}: it has {} of shape [0], so it cannot be {}: {}\n  hint: DeepSpeed's ZeRO-3 leaves them so, and keeps the "
      "values in the ranks' files; gather them with its zero_to_fp32.py",
      checkpoint.path, count_of(empty.size(), "empty weight"), verb, some_of(empty));
}

}  // namespace tensorkeep
