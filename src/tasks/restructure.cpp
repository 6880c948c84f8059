#include <algorithm>
#include <set>

#include "containers/json.h"
#include "conventions/configurations.h"
#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "core/numbers.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "formats/format.h"
#include "formats/keras/keras.h"
#include "formats/tf/moving_averages.h"
#include "io/paths.h"
#include "ops/dequantise.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/parts.h"
#include "tensorkeep/ops/statistics.h"
#include "tensorkeep/tasks/convert.h"
#include "tensorkeep/tasks/restore.h"

namespace tensorkeep {
namespace {

/// Kernels that add in another order leave replicas a few roundings apart.
bool are_replicas(const Source& first, const Source& second, DType dtype) {
  if (!is_float(dtype) || first.size() != second.size()) return false;
  const std::size_t width = size_of(dtype);
  Distance apart;
  for_each_block(first.size(), kBlockBytes, [&](std::uint64_t offset, std::size_t size) {
    std::vector<double> a(size / width);
    std::vector<double> b(size / width);
    widen(dtype, bytes_of(read_range(first, offset, size)).data(), a.size(), a.data());
    widen(dtype, bytes_of(read_range(second, offset, size)).data(), b.size(), b.data());
    apart.merge(distance(a.data(), b.data(), a.size(), {}));
  });
  return apart.relative() <= (width <= 2 ? 1e-2 : 1e-4);
}

/// Statistics differ between ranks in any data-parallel training. Weights differ when each rank holds a part of the
/// model in plain tensors, and then rank 0's are not the model.
void refuse_unjoined_weights(const Checkpoint& checkpoint) {
  const Format* format = find_format(checkpoint.format);
  if (!format || !format->is_run_step) return;
  const auto tensors = checkpoint.by_name();
  const auto check = [&](const std::string& path, const Value& copy_leaf, const Value& start) {
    if (!copy_leaf.is(Value::Kind::kTensor) || !is_named_like_weight(path)) return;
    const auto whole = tensors.find(path);
    const auto copy = tensors.find(copy_leaf.str());
    if ((whole == tensors.end() ? role_from_name(path) : whole->second->role) != Role::kModel) return;
    if (whole != tensors.end() && copy != tensors.end() && whole->second->dtype == copy->second->dtype) {
      const Tensor& own = *copy->second;
      const SourcePtr original =
          start.is_null() ? whole->second->source : box_of(*whole->second, start.integers(), own.shape);
      if (are_replicas(*original, *own.source, own.dtype)) return;
    }
    fail(
        "{}: the ranks hold different values for {}, and nothing says how they join\n  hint: save sharded weights as "
        "DTensors, and a pipeline's stages under names of their own; or take one rank's with --keep",
        checkpoint.path, quote(path));
  };
  for (const auto& rank : checkpoint.tree[kRanksKey].entries()) {
    for (const Value& replica : rank.second[kReplicasKey].items())
      check(replica.item(0).str(), replica.item(2), replica.item(1));
    visit(rank.second, [&](const Value& value, const std::string& path) {
      check(path, value, {});
      return true;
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

bool means_moving_average_copies(const std::string& part, const Checkpoint& checkpoint) {
  return part == tf::kMovingAveragePart && !tf::moving_average_copies(checkpoint).empty() &&
         std::ranges::count(parts_in(checkpoint), part) == 0;
}

/// Once the weights have their values.
void drop_moving_average_copies(Checkpoint& checkpoint, const Observer& observer) {
  std::set<std::string> copies;
  for (const auto& [weight, copy] : tf::moving_average_copies(checkpoint)) copies.insert(copy);
  observer.tally("put in the weights' place", "tensor",
                 drop_tensors(checkpoint, [&](const Tensor& tensor) { return copies.contains(tensor.name); }));
}

}  // namespace

Checkpoint restructure(Checkpoint checkpoint, const Edits& edits, const Context& context) {
  if (edits.cut_at && edits.trim_ctc) fail("give either --cut-at or --trim-ctc");
  if (edits.cut_at || edits.trim_ctc || !edits.architecture.empty())
    checkpoint = keras::as_model(std::move(checkpoint));
  if (!edits.architecture.empty())
    checkpoint = keras::with_architecture(std::move(checkpoint), *context.fs, edits.architecture);
  if (!edits.roles.empty()) state_roles(checkpoint, edits.roles, context);
  if (edits.dequantise) {
    const std::string config = join_path(folder_of(checkpoint.path), "config.json");
    StatedQuantisation stated;
    if (!checkpoint.path.empty() && context.fs->is_file(config))
      stated = with_context(config, [&] { return stated_quantisation(parse_json(context.fs->read(config))); });
    checkpoint = dequantise(std::move(checkpoint), stated, context);
  }
  const bool takes_model = edits.selection.model_only || !edits.part.empty();
  if (takes_model && edits.selection.keep.empty()) refuse_unjoined_weights(checkpoint);
  if (edits.cut_at || edits.trim_ctc) checkpoint = keras::cut(checkpoint, edits.cut_at, context);
  const bool part_is_copies = means_moving_average_copies(edits.part, checkpoint);
  if (edits.moving_averages || part_is_copies) checkpoint = tf::with_moving_averages(std::move(checkpoint));
  if (part_is_copies) drop_moving_average_copies(checkpoint, context);
  if (!edits.part.empty() && !part_is_copies) checkpoint = take_part(std::move(checkpoint), edits.part, context);
  Selection selection = edits.selection;
  if (part_is_copies) selection.model_only = true;
  checkpoint = select(std::move(checkpoint), selection, context);
  if (edits.dequantise) require_dequantised(checkpoint);
  return checkpoint;
}

}  // namespace tensorkeep
