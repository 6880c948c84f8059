#include "tensorkeep/tasks/convert.h"

#include <utility>

#include "tasks/export.h"
#include "tasks/locate.h"
#include "tasks/open_save.h"
#include "tasks/output_format.h"
#include "tensorkeep/ops/cast.h"

namespace tensorkeep {

std::string convert(const std::string& input, const std::string& output, const Edits& edits, const SaveOptions& options,
                    const Context& context) {
  Save source = with_side_files(save_at(locate(input, context), context), *context.fs);
  exclude_output(source, output, *context.fs);
  std::vector<PartOutput> outputs;
  SaveOptions settled = options;
  for (const PartChoice& choice : parts_for_output(source, edits.part, output, options, context)) {
    Edits inner = edits;
    inner.part = choice.inner_part;
    Checkpoint checkpoint = open_chosen(source, choice, !edits.part.empty(), context);
    if (!options.like.empty()) inner.selection.model_only = true;
    if (makes_model_folder(source, *choice.part, checkpoint, output, options, *context.fs)) {
      settled = for_model_folder(options, output);
      inner.selection.model_only = true;
    }
    checkpoint = restructure(std::move(checkpoint), inner, context);
    if (edits.dtype) checkpoint = cast(std::move(checkpoint), *edits.dtype, context);
    outputs.push_back({*choice.part, std::move(checkpoint), !edits.part.empty()});
  }
  return write_export(std::move(outputs), {source}, output, settled, context);
}

}  // namespace tensorkeep
