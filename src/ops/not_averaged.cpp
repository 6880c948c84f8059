#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "tensorkeep/core/error.h"
#include "tensorkeep/ops/mean.h"

namespace tensorkeep {
namespace {

/// Stops at the first block that differs.
bool has_same_bytes(const Tensor& first, const Tensor& second) {
  if (first.dtype != second.dtype || first.shape != second.shape) return false;
  const std::uint64_t size = first.source->size();
  if (size == 0 || first.source == second.source) return true;
  const bool gathers = first.source->access() == Access::kLargeBlocks;
  const std::size_t block = std::min<std::uint64_t>(size, gathers ? 64 * kBlockBytes : kBlockBytes);
  const Buffer ours(block);
  const Buffer theirs(block);
  for (std::uint64_t at = 0; at < size; at += block) {
    const std::size_t count = std::min<std::uint64_t>(block, size - at);
    first.source->read(at, ours.first(count));
    second.source->read(at, theirs.first(count));
    if (std::memcmp(ours.data(), theirs.data(), count) != 0) return false;
  }
  return true;
}

/// Counters, random state and an optimizer's state differ in any training, so a difference there tells nothing.
bool difference_matters(const Tensor& tensor) {
  if (tensor.role == Role::kOther) {
    // So does one number of a scheduler or a callback, such as its best score.
    const bool is_reading = tensor.count() == 1 && role_from_name(tensor.name) == Role::kOther;
    return is_float(component_of(tensor.dtype)) && !is_reading;
  }
  const bool is_counter = tensor.kind == TensorKind::kCounter || tensor.kind == TensorKind::kBookkeeping;
  return tensor.role == Role::kModel && is_integer(tensor.dtype) && !is_counter;
}

std::vector<Tensor> taken_from_newest(Checkpoint newest) {
  ensure_facts(newest);
  std::unordered_set<const Source*> averaged;
  for (const Tensor& tensor : newest.tensors) {
    if (is_averaged(tensor)) averaged.insert(tensor.source.get());
  }
  std::erase_if(newest.tensors, [&](const Tensor& tensor) {
    return !difference_matters(tensor) || averaged.contains(tensor.source.get());
  });
  return std::move(newest.tensors);
}

std::vector<Tensor> constants_of(const Checkpoint& checkpoint) {
  if (!checkpoint.origin) return {};
  try {
    return checkpoint.origin->constants();
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    // The weights can be averaged without the graph that lies beside them.
    return {};
  }
}

/// Moves to `differing` the names of those of `alike` that have other values among `others`.
void find_differing(std::vector<Tensor>& alike, const std::vector<Tensor>& others,
                    std::vector<std::string>& differing) {
  std::unordered_map<std::string_view, const Tensor*> by_name;
  for (const Tensor& tensor : others) by_name.emplace(tensor.name, &tensor);
  std::vector<Tensor> still_alike;
  for (Tensor& tensor : alike) {
    const auto other = by_name.find(tensor.name);
    if (other == by_name.end() || has_same_bytes(tensor, *other->second)) {
      still_alike.push_back(std::move(tensor));
    } else {
      differing.push_back(tensor.name);
    }
  }
  alike = std::move(still_alike);
}

}  // namespace

std::vector<std::string> differing_but_not_averaged(const std::vector<Checkpoint>& inputs, std::size_t newest) {
  if (inputs.size() < 2) return {};
  std::vector<Tensor> tensors = taken_from_newest(inputs.at(newest));
  std::vector<Tensor> constants = constants_of(inputs[newest]);
  std::vector<std::string> differing;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (i == newest) continue;
    if (!tensors.empty()) find_differing(tensors, inputs[i].tensors, differing);
    if (!constants.empty()) find_differing(constants, constants_of(inputs[i]), differing);
  }
  return differing;
}

}  // namespace tensorkeep
