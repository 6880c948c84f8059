#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/runs/choose.h"
#include "tensorkeep/tasks/convert.h"
#include "tensorkeep/tasks/evaluator.h"

namespace tensorkeep {

struct AverageOptions {
  /// With either, the one path is a run directory, and this many of its checkpoints are taken.
  std::optional<std::size_t> best;
  std::optional<std::size_t> last;
  Criterion criterion;
  RunOptions run;

  /// One per input: in the order of the paths, or for a run from oldest to newest. They may be negative.
  std::vector<double> weights;
  /// An exponential moving average with this decay, from oldest to newest. Of a whole run, unless some are chosen.
  std::optional<double> ema;
  Edits edits;
  /// Settings, or whole side files, that may differ between the inputs: "rope_theta", "tokenizer.json".
  std::vector<std::string> may_differ;
};

struct Ingredient {
  std::string path;
  std::optional<std::int64_t> step;
  std::optional<double> score;
  double weight = 1;
};

struct Average {
  /// Lazy: the maths is done as it is read. Where several parts were written, the main or first one.
  Checkpoint checkpoint;
  std::vector<Ingredient> inputs;
  /// What `score` measures, if the inputs were chosen by one.
  std::string metric;
  /// Where it was written, if it was.
  std::string output;
};

/// Chooses, opens and checks the inputs. See mean() for the maths.
Average averaged(const std::vector<std::string>& paths, const AverageOptions& options = {},
                 const Context& context = {});

/// The checkpoint, after a note of what it is the average of.
Checkpoint note_inputs(Average average, const Observer& observer);

/// Writes averaged(). In another format than the inputs', it writes the model alone. A folder gets every part of the
/// inputs, each averaged, and their side files.
Average average(const std::vector<std::string>& paths, const std::string& output, const AverageOptions& options = {},
                const SaveOptions& save_options = {}, const Context& context = {});

/// Goes through a run's best checkpoints, best first, and keeps each only if the evaluator scores the average with
/// it better than without. The evaluator's metric is `criterion`'s, or else its only one.
Average greedy_average(const std::string& run, const std::string& output, const Evaluator& evaluator,
                       const AverageOptions& options, const SaveOptions& save_options = {},
                       const Context& context = {});

/// Writes the average again whenever a live run gains a checkpoint, until none has come for `timeout` seconds.
/// "{step}" in `output` stands for the newest step; without it, the one output is replaced atomically.
void follow_average(const std::string& run, const std::string& output, const AverageOptions& options,
                    SaveOptions save_options, double timeout, const std::function<void(const Average&)>& on_written,
                    const Context& context = {});

}  // namespace tensorkeep
