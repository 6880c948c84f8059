#pragma once

#include "trainers/trainer.h"

namespace tensorkeep {

/// Lists any folder whose saves have numbers in their names, asking `trainer` for what it knows better.
void list_by_general_rule(const Trainer& trainer, const RunFolder& folder, Listing& listing);

}  // namespace tensorkeep
