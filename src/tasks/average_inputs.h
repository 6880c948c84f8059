#pragma once

#include <optional>
#include <string>
#include <vector>

#include "facts/save.h"
#include "runs/live_reading.h"
#include "tensorkeep/tasks/average.h"

// Which saves an average takes, and how it weighs them.

namespace tensorkeep {

/// The inputs, before they are opened. From a run they go from oldest to newest, and from several, run after run.
struct Choice {
  std::vector<Ingredient> inputs;
  /// For each input.
  std::vector<Save> saves;
  std::optional<Ranking> ranking;
  /// Whether they were chosen, rather than named; and whether they are known to be of one training.
  bool from_run = false;
  bool is_one_training = false;

  void add(const Entry& entry, std::optional<double> score, FileSystem& fs);
};

Choice choose_inputs(const std::vector<std::string>& paths, const AverageOptions& options, LiveReading& reading,
                     const Context& context);

/// The inputs' indices, from oldest to newest: by their recorded steps if all have one, else as they were given. Where
/// their order sets their weights, names that differ only in their numbers go by those: a shell lists 50 after 400.
std::vector<std::size_t> by_age(const std::vector<Checkpoint>& inputs, bool from_run, bool is_moving);

/// Empty if they are all equal. `steps` has one for each input, where it is known.
std::vector<double> weights_for(const std::vector<std::size_t>& oldest_first,
                                const std::vector<std::optional<std::int64_t>>& steps, const AverageOptions& options);

/// For two saves that hold running means, as they were opened: the weights that leave the mean of the batches between.
std::vector<double> weights_of_running_means(const std::vector<Checkpoint>& inputs, const AverageOptions& options);

/// Opens, averages and writes them.
Average write_average(Choice choice, const std::string& output, const AverageOptions& options,
                      const SaveOptions& save_options, const Context& context);

}  // namespace tensorkeep
