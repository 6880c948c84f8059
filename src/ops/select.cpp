#include "tensorkeep/ops/select.h"

#include <algorithm>
#include <unordered_set>

#include "conventions/tensor_facts.h"
#include "conventions/wrappers.h"
#include "core/pattern.h"
#include "ops/model_only.h"
#include "ops/rename.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// With `model_only`, a pattern may also be meant for the names that the model knows.
bool matches_tensor(const Pattern& pattern, const Tensor& tensor, bool model_only) {
  if (pattern.match(tensor.name)) return true;
  if (!model_only) return false;
  return (!tensor.name_in_set.empty() && pattern.match(tensor.name_in_set)) ||
         (!tensor.name_in_part.empty() && pattern.match(tensor.name_in_part));
}

void filter(Checkpoint& checkpoint, const std::vector<std::string>& expressions, bool keep, bool model_only,
            const Observer& observer) {
  std::unordered_set<const Tensor*> matched;
  bool any_pattern = false;
  for (const std::string& expression : expressions) {
    // As for deeplearn.js's dumper, an empty pattern is no pattern.
    if (expression.empty()) continue;
    any_pattern = true;
    const Pattern pattern(expression);
    bool used = false;
    for (const Tensor& tensor : checkpoint.tensors) {
      if (!matches_tensor(pattern, tensor, model_only)) continue;
      matched.insert(&tensor);
      used = true;
    }
    if (!used) observer.note(text("no tensor's name starts with {}", quote(expression)));
  }
  if (!any_pattern) return;
  observer.tally("dropped as asked", "tensor",
                 drop_tensors(checkpoint, [&](const Tensor& tensor) { return matched.contains(&tensor) != keep; }));
}

void keep_and_drop(Checkpoint& checkpoint, const Selection& selection, const Observer& observer) {
  filter(checkpoint, selection.keep, true, selection.model_only, observer);
  filter(checkpoint, selection.drop, false, selection.model_only, observer);
}

void select_from_model(Checkpoint& checkpoint, const Selection& selection, const Observer& observer) {
  ensure_facts(checkpoint);
  const bool filters = !selection.keep.empty() || !selection.drop.empty();
  if (filters) {
    // `--keep ema/` means that part, so it is completed as `--part ema` would be.
    const std::vector<Tensor> whole = checkpoint.tensors;
    keep_and_drop(checkpoint, selection, observer);
    Checkpoint lacking{.tensors = lacking_from_copy(checkpoint, whole)};
    filter(lacking, selection.drop, false, true, {});
    complete_copy(checkpoint, lacking.tensors, observer);
  }
  // Patterns apply to tensors alone, so the extra state would no longer fit them.
  const bool keeps_extra_state = !filters && selection.rename.empty();
  keep_model_only(checkpoint, keeps_extra_state, observer);
}

void rename_by_rule(Checkpoint& checkpoint, const std::string& expression, const std::string& replacement,
                    const Observer& observer) {
  const Pattern pattern(expression);
  const auto matches = [&](const Tensor& tensor) { return pattern.match(tensor.name).has_value(); };
  if (std::ranges::none_of(checkpoint.tensors, matches))
    observer.note(text("no tensor's name starts with {}", quote(expression)));
  rename_tensors(checkpoint, [&](const Tensor& tensor) { return pattern.replace_start(tensor.name, replacement); });
}

}  // namespace

Checkpoint select(Checkpoint checkpoint, const Selection& selection, const Observer& observer) {
  with_context(checkpoint.path, [&] {
    const bool had_tensors = !checkpoint.tensors.empty();
    if (selection.model_only) {
      select_from_model(checkpoint, selection, observer);
    } else {
      keep_and_drop(checkpoint, selection, observer);
    }
    if (had_tensors && checkpoint.tensors.empty())
      fail("no tensor is left\n  hint: `tensorkeep ls` shows their names and roles");
    if (selection.strip_wrappers)
      rename_tensors(checkpoint, [](const Tensor& tensor) { return without_wrappers(tensor.name); });
    for (const auto& [expression, replacement] : selection.rename)
      rename_by_rule(checkpoint, expression, replacement, observer);
  });
  return checkpoint;
}

}  // namespace tensorkeep
