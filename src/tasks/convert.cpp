#include "tensorkeep/tasks/convert.h"

#include "conventions/roles.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "formats/keras/keras.h"
#include "formats/tf/moving_averages.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/cast.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {
namespace {

/// Statistics differ between ranks in any data-parallel training. Weights differ when each rank holds a part of the
/// model in plain tensors, and then rank 0's are not the model.
void refuse_unjoined_weights(const Checkpoint& checkpoint) {
  static const Pattern kWeight(R"((^|[./_])(weight|bias|kernel|embeddings?)$)");
  for (const auto& rank : checkpoint.tree[kRanksKey].entries()) {
    visit(rank.second, [&](const Value& value, const std::string& path) {
      if (!value.is(Value::Kind::kTensor) || !kWeight.search(path) || role_from_name(path) != Role::kModel) return true;
      fail(
          "{}: the ranks hold different values for {}, and nothing says how they join\n  hint: save sharded weights as "
          "DTensors; or take one rank's with --keep",
          checkpoint.path, quote(path));
    });
  }
}

}  // namespace

Checkpoint restructure(Checkpoint checkpoint, const Edits& edits, const Context& context) {
  if (edits.cut_at && edits.trim_ctc) fail("give either --cut-at or --trim-ctc");
  if (checkpoint.format == "tensorkeep" && edits.selection.model_only && edits.selection.keep.empty())
    refuse_unjoined_weights(checkpoint);
  if (!edits.architecture.empty())
    checkpoint = keras::with_architecture(std::move(checkpoint), *context.fs, edits.architecture);
  if (edits.cut_at || edits.trim_ctc) checkpoint = keras::cut(checkpoint, edits.cut_at, context);
  if (edits.moving_averages) checkpoint = tf::with_moving_averages(std::move(checkpoint));
  return select(std::move(checkpoint), edits.selection, context);
}

std::string convert(const std::string& input, const std::string& output, const Edits& edits, const SaveOptions& options,
                    const Context& context) {
  Checkpoint checkpoint = restructure(open(input, context), edits, context);
  if (edits.dtype) checkpoint = cast(std::move(checkpoint), *edits.dtype, context);
  return save(std::move(checkpoint), output, options, context);
}

}  // namespace tensorkeep
