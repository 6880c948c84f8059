#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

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

  /// The one model meant, where a save holds several: a part of a folder, or one of parts_in().
  std::string part;
  /// Pattern and role. Patterns match from a name's start, and a later rule wins.
  std::vector<std::pair<std::string, Role>> roles;
  /// Quantised tensors become float32, and their scales go.
  bool dequantise = false;
};

/// Applies all edits but the cast: the roles first, the selection last.
Checkpoint restructure(Checkpoint checkpoint, const Edits& edits, const Context& context = {});

/// open() and restructure(). `edits.part` may name a part of a folder, or one inside a file.
Checkpoint open_edited(const std::string& path, const Edits& edits, const Context& context = {});

/// A folder gets every part of the input, and its side files. Returns the path that opens the result.
std::string convert(const std::string& input, const std::string& output, const Edits& edits = {},
                    const SaveOptions& options = {}, const Context& context = {});

}  // namespace tensorkeep
