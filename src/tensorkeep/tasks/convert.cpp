#include "tensorkeep/tasks/convert.h"

#include "tensorkeep/core/text.h"
#include "tensorkeep/formats/keras/keras.h"
#include "tensorkeep/formats/tf/moving_averages.h"
#include "tensorkeep/ops/cast.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {

Checkpoint restructure(Checkpoint checkpoint, const Edits& edits, const Context& context) {
  if (edits.cut_at && edits.trim_ctc) fail("give either --cut-at or --trim-ctc");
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
