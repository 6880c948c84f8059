#include "tensorkeep/tasks/open.h"

#include "tasks/locate.h"
#include "tasks/open_save.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Inside one file it would get them from its model.
void note_what_average_lacks(const Save& save, const Checkpoint& average, const Context& context) {
  const auto count_weights = [](const Checkpoint& model) {
    return std::ranges::count(model.tensors, Role::kModel, &Tensor::role);
  };
  for (const Part& model : save.parts) {
    if (save.parts.size() != 2 || model.is_moving_average || !model.headers) continue;
    if (const auto more = count_weights(*model.headers) - count_weights(average); more > 0)
      context.note(text("{} has {} fewer than {}, such as buffers; a folder, as in `-o out/`, gets both", average.path,
                        count_of(more, "tensor"), quote(model.name)));
  }
}

}  // namespace

Checkpoint open_and_warn(const Save& save, const Part& part, const Context& context) {
  Checkpoint checkpoint = open_part(*context.fs, save, part);
  for (const std::string& warning : checkpoint.warnings) context.note(text("{}: {}", checkpoint.path, warning));
  if (part.is_moving_average && context.on_note) note_what_average_lacks(save, checkpoint, context);
  if (!part.caveat.empty()) context.note(text("{}: {}", checkpoint.path, part.caveat));
  return checkpoint;
}

Checkpoint open_save(const Save& save, const Edits& edits, Purpose purpose, const Context& context) {
  const PartChoice choice = choose_part(save, edits.part, purpose, context);
  Edits inner = edits;
  inner.part = choice.inner_part;
  return restructure(open_and_warn(save, *choice.part, context), inner, context);
}

Checkpoint open_edited(const std::string& path, const Edits& edits, const Context& context) {
  return open_save(save_at(locate(path, context), context), edits, Purpose::kLook, context);
}

Checkpoint open(const std::string& path, const Context& context) {
  const Save save = save_at(locate(path, context), context);
  return open_and_warn(save, *choose_part(save, "", Purpose::kLook, context).part, context);
}

bool is_run(const std::string& path, const Context& context) {
  if (!context.fs->is_directory(path)) return false;
  const Location location = locate(path, context);
  return location.kind == Location::Kind::kRun && !location.save;
}

}  // namespace tensorkeep
