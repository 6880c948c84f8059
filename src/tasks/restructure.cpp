#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "formats/format.h"
#include "formats/keras/keras.h"
#include "formats/tf/moving_averages.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/parts.h"
#include "tensorkeep/tasks/convert.h"

namespace tensorkeep {
namespace {

/// Statistics differ between ranks in any data-parallel training. Weights differ when each rank holds a part of the
/// model in plain tensors, and then rank 0's are not the model.
void refuse_unjoined_weights(const Checkpoint& checkpoint) {
  const Format* format = find_format(checkpoint.format);
  if (!format || !format->is_run_step) return;
  const auto tensors = checkpoint.by_name();
  for (const auto& rank : checkpoint.tree[kRanksKey].entries()) {
    visit(rank.second, [&](const Value& value, const std::string& path) {
      if (!value.is(Value::Kind::kTensor) || !is_named_like_weight(path)) return true;
      const auto of_first_rank = tensors.find(path);
      const Role role = of_first_rank == tensors.end() ? role_from_name(path) : of_first_rank->second->role;
      if (role != Role::kModel) return true;
      fail(
          "{}: the ranks hold different values for {}, and nothing says how they join\n  hint: save sharded weights as "
          "DTensors; or take one rank's with --keep",
          checkpoint.path, quote(path));
    });
  }
}

void state_roles(Checkpoint& checkpoint, const std::vector<std::pair<std::string, Role>>& rules,
                 const Observer& observer) {
  for (const auto& [expression, role] : rules) {
    const Pattern pattern(expression);
    bool matched = false;
    for (Tensor& tensor : checkpoint.tensors) {
      if (!pattern.match(tensor.name) && (tensor.name_in_set.empty() || !pattern.match(tensor.name_in_set))) continue;
      tensor.role = role;
      tensor.role_evidence = Evidence::kStated;
      matched = true;
    }
    // No error, as the rule may be meant for another file of the save.
    if (!matched) observer.note(text("--role: no tensor's name starts with {}", quote(expression)));
  }
  decide_facts(checkpoint);
}

}  // namespace

Checkpoint restructure(Checkpoint checkpoint, const Edits& edits, const Context& context) {
  if (edits.cut_at && edits.trim_ctc) fail("give either --cut-at or --trim-ctc");
  if (!edits.architecture.empty())
    checkpoint = keras::with_architecture(std::move(checkpoint), *context.fs, edits.architecture);
  if (!edits.roles.empty()) state_roles(checkpoint, edits.roles, context);
  const bool takes_model = edits.selection.model_only || !edits.part.empty();
  if (takes_model && edits.selection.keep.empty()) refuse_unjoined_weights(checkpoint);
  if (edits.cut_at || edits.trim_ctc) checkpoint = keras::cut(checkpoint, edits.cut_at, context);
  if (edits.moving_averages) checkpoint = tf::with_moving_averages(std::move(checkpoint));
  if (!edits.part.empty()) checkpoint = take_part(std::move(checkpoint), edits.part, context);
  return select(std::move(checkpoint), edits.selection, context);
}

}  // namespace tensorkeep
