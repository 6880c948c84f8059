#pragma once

#include "tensorkeep/frontend/settings.h"
#include "tensorkeep/runs/retention.h"
#include "tensorkeep/tasks/freeze.h"
#include "tensorkeep/tasks/merge.h"

// The command and the Python package both read their options here, so they cannot come to differ.

namespace tensorkeep {

/// From a map, or from texts such as "NAME=VALUE". The "=" is the last that is no part of a look-around such as "(?=".
std::vector<std::pair<std::string, Value>> pairs_from(const Settings& settings, const std::string& name,
                                                      std::string_view form);

Criterion criterion_from(const Settings& settings);
RunOptions run_options_from(const Settings& settings);
Retention retention_from(const Settings& settings);

Edits edits_from(const Settings& settings);
SaveOptions save_options_from(const Settings& settings);

/// Which of a run's checkpoints are meant: `best` or `last`, and all that says what is best.
AverageOptions choice_from(const Settings& settings);
/// choice_from(), with the weights and the edits.
AverageOptions average_options_from(const Settings& settings);

MergeOptions merge_options_from(const Settings& settings);

ModelOptions model_options_from(const Settings& settings);
/// `load_model` is asked for only if the result is to be checked.
FreezeOptions freeze_options_from(const Settings& settings, const std::function<ModelLoader()>& load_model);

}  // namespace tensorkeep
