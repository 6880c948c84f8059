#pragma once

#include "saves/parts.h"
#include "tensorkeep/tasks/convert.h"

namespace tensorkeep {

/// open_part(), which also notes what the reader found odd.
Checkpoint open_and_warn(const Save& save, const Part& part, const Context& context);

/// The same. A moving average that was named, and so is taken without its model, gets what it lacks from that model.
Checkpoint open_chosen(const Save& save, const PartChoice& choice, bool was_named, const Context& context);

/// The part that `edits` names, or the one that is plainly meant, with all edits but the cast.
Checkpoint open_save(const Save& save, const Edits& edits, Purpose purpose, const Context& context);

}  // namespace tensorkeep
