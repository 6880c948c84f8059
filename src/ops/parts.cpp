#include "tensorkeep/ops/parts.h"

#include <algorithm>
#include <unordered_set>

#include "conventions/tensor_facts.h"
#include "ops/model_only.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

std::vector<std::string> names_of_parts(const Checkpoint& checkpoint) {
  std::unordered_set<std::string_view> with_tensors;
  for (const Tensor& tensor : checkpoint.tensors) with_tensors.insert(tensor.part);
  std::vector<std::string> names;
  for (const PartFacts& part : checkpoint.parts.value_or(std::vector<PartFacts>())) {
    if (!part.name.empty() && with_tensors.contains(part.name)) names.push_back(part.name);
  }
  return names;
}

void require_part(const Checkpoint& checkpoint, const std::string& name) {
  const std::vector<std::string> names = names_of_parts(checkpoint);
  if (std::ranges::count(names, name) > 0) return;
  if (names.empty()) fail("there is no part {}: it holds one flat model\n  hint: leave --part out", quote(name));
  fail("there is no part {}\n  hint: give --part one of {}", quote(name), some_of(names, 20));
}

/// A tensor that is stated to be the model's, and lies in none of the parts, goes with any of them.
bool goes_with_part(const Tensor& tensor, const std::string& name) {
  if (tensor.role != Role::kModel || tensor.part == name) return true;
  return tensor.part.empty() && tensor.role_evidence == Evidence::kStated;
}

void drop_other_models(Checkpoint& checkpoint, const std::string& name, const Observer& observer) {
  std::vector<std::string> others;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (!goes_with_part(tensor, name)) others.push_back(tensor.name);
  }
  // The tree is about to go, so it need not follow.
  std::erase_if(checkpoint.tensors, [&](const Tensor& tensor) { return !goes_with_part(tensor, name); });
  observer.tally(text("left out as not of {}", quote(name)), "tensor", others);
}

}  // namespace

std::vector<std::string> parts_in(const Checkpoint& checkpoint) {
  if (has_facts(checkpoint)) return names_of_parts(checkpoint);
  Checkpoint examined = checkpoint;
  decide_facts(examined);
  return names_of_parts(examined);
}

Checkpoint take_part(Checkpoint checkpoint, const std::string& name, const Observer& observer) {
  with_context(checkpoint.path, [&] {
    ensure_facts(checkpoint);
    require_part(checkpoint, name);
    std::vector<PartFacts> parts = checkpoint.parts.value_or(std::vector<PartFacts>());
    // Alone, it is loaded as a model of its own.
    std::ranges::find(parts, name, &PartFacts::name)->loads_in_place = false;
    checkpoint.parts = std::move(parts);
    const std::vector<Tensor> whole = checkpoint.tensors;
    drop_other_models(checkpoint, name, observer);
    complete_copy(checkpoint, lacking_from_copy(checkpoint, whole), observer);
    keep_model_only(checkpoint, true, observer);
  });
  return checkpoint;
}

}  // namespace tensorkeep
