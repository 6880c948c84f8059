#pragma once

#include <string>
#include <vector>

#include "trainers/trainer.h"

// Which of a folder's names make up a run.

namespace tensorkeep {

/// The one series that is the run; or several, if the trainer's files record how they interleave. Notes the names that
/// it leaves out. Throws Error, asking for --pattern, if the choice or the order is unclear.
SeriesMap choose_series(const Trainer& trainer, const RunFolder& folder, std::vector<std::string>& notes);

/// Throws Error, asking for --pattern.
[[noreturn]] void refuse_several_series(const std::string& folder, const SeriesMap& all);

}  // namespace tensorkeep
