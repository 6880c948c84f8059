#pragma once

#include <optional>
#include <string>

#include "tensorkeep/ops/select.h"
#include "tensorkeep/tasks/save.h"

namespace tensorkeep {

/// What to do to a checkpoint between reading and writing it.
struct Edits {
  Selection selection;
  /// For the model's floating-point tensors.
  std::optional<DType> dtype;

  /// Keras: the JSON file that describes the model whose weights are opened.
  std::string architecture;
  /// Keras: end the model at this layer, or where its CTC loss head begins.
  std::optional<std::string> cut_at;
  bool trim_ctc = false;

  /// TensorFlow: give weights the values of their moving-average copies.
  bool moving_averages = false;
};

/// Applies all edits but the cast.
Checkpoint restructure(Checkpoint checkpoint, const Edits& edits, const Context& context = {});

/// Returns the path that opens the result.
std::string convert(const std::string& input, const std::string& output, const Edits& edits = {},
                    const SaveOptions& options = {}, const Context& context = {});

}  // namespace tensorkeep
