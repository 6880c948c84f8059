#include "tensorkeep/tasks/convert.h"

#include "tensorkeep/ops/cast.h"
#include "tensorkeep/tasks/open.h"

namespace tensorkeep {

std::string convert(const std::string& input, const std::string& output, const Edits& edits, const SaveOptions& options,
                    const Context& context) {
  Checkpoint checkpoint = restructure(open(input, context), edits, context);
  if (edits.dtype) checkpoint = cast(std::move(checkpoint), *edits.dtype, context);
  return save(std::move(checkpoint), output, options, context);
}

}  // namespace tensorkeep
