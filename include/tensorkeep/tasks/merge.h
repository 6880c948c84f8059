#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/ops/merge.h"
#include "tensorkeep/tasks/average.h"

namespace tensorkeep {

struct MergeOptions {
  MergeRecipe recipe;
  /// With either, a run beside the base stands for the mean of this many of its checkpoints.
  std::optional<std::size_t> best;
  std::optional<std::size_t> last;
  Criterion criterion;
  RunOptions run;

  /// They apply to every input. The result is always the model alone.
  Edits edits;
  /// Settings, or whole side files, in which a fine-tune may differ from the base. "base" lets an adapter go into
  /// another model than it was trained with, and "pooler" or "head" lets a classifier lack that.
  std::vector<std::string> may_differ;
  /// For a LoRA that does not record its alpha.
  std::optional<double> alpha;
};

struct Merge {
  /// Lazy. Where several parts were written, the main or first one.
  Checkpoint checkpoint;
  /// The saves that were merged into the base, each with its share of its run's weight.
  std::vector<Ingredient> inputs;
  /// What `score` measures, if any were chosen by one.
  std::string metric;
  /// Where it was written, if it was.
  std::string output;
};

/// The base, moved by the updates of `others`: adapters, fine-tuned models, or runs of either. With no others, the base
/// is a model with LoRA layers inside, and they are folded into its weights. Throws MismatchError for the wrong base.
Merge merged(const std::string& base, const std::vector<std::string>& others, const MergeOptions& options = {},
             const Context& context = {});

/// Writes merged(). A folder gets every part of the base and its side files, and an adapter's tokenizer.
Merge merge(const std::string& base, const std::vector<std::string>& others, const std::string& output,
            const MergeOptions& options = {}, const SaveOptions& save_options = {}, const Context& context = {});

}  // namespace tensorkeep
