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

/// How a learning rate falls to zero: in a line, as half a cosine, or as 1 - √t.
enum class Decay : std::uint8_t { kLinear, kCosine, kSqrt };
/// "linear", "cosine" or "sqrt". Throws Error for all else.
Decay parse_decay(std::string_view name);

struct AverageOptions {
  /// With either, the paths are run directories, and this many of their checkpoints are taken. `last` takes one run.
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

  /// Takes this many of each run's best.
  std::optional<std::size_t> best_of_each;
  /// Weighs the saves of a training at a constant rate as if its rate had decayed so, from the oldest on.
  std::optional<Decay> decay;

  /// icefall's: each save holds the mean of all weights so far, so two give the mean of those between. They are the
  /// two paths, or the ends of a run's `last` stretches.
  bool running_mean = false;

  /// For LoRA: the nearest update of this rank, rather than the exact one.
  std::optional<std::int64_t> rank;
  /// For LoRA: the nearest update of the rank that each layer has, so that it fits the live model.
  bool keeps_ranks = false;
  /// For a LoRA that does not record its alpha.
  std::optional<double> alpha;
  /// Averages an adapter's tensors like any others, which does not give the mean of its updates.
  bool elementwise = false;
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
  /// For LoRA: the highest rank of a layer, and what that rank has cost, as a share of the mean update's norm.
  std::optional<std::int64_t> rank;
  double error = 0;
};

/// Chooses, opens and checks the inputs. See mean() for the maths; LoRA layers get the mean of their updates.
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

/// The same over a sweep, with `best` or `best_of_each`.
Average greedy_average_of_runs(const std::vector<std::string>& runs, const std::string& output,
                               const Evaluator& evaluator, const AverageOptions& options,
                               const SaveOptions& save_options = {}, const Context& context = {});

/// Writes the average again whenever a live run gains a checkpoint, until none has come for `timeout` seconds.
/// "{step}" in `output` stands for the newest step; without it, the one output is replaced atomically.
void follow_average(const std::string& run, const std::string& output, const AverageOptions& options,
                    SaveOptions save_options, double timeout, const std::function<void(const Average&)>& on_written,
                    const Context& context = {});

}  // namespace tensorkeep
