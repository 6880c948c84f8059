#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/formats/tf/object_graph.h"

namespace tensorkeep {

/// A tensor of a live program, to be given its saved value.
struct Destination {
  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape;
  /// Where the value goes. May be empty for match_destinations().
  ByteSpan memory;
  /// Set if this rank holds only a piece of the tensor.
  std::optional<Placement> placement;
};

struct RestoreOptions {
  /// Restores what fits, and notes the rest, where otherwise that would be an error. For warm starts.
  bool partial = false;
  /// Pattern and replacement, for the checkpoint's names.
  std::vector<std::pair<std::string, std::string>> rename;
};

/// One model, or other set of tensors that must all be found.
struct DestinationGroup {
  /// Where in the checkpoint's tree it would have been saved: "model". If nothing is there and `is_the_model` is
  /// set, the checkpoint's own model is taken, wherever it lies.
  std::string place;
  bool is_the_model = false;
  /// Paths below `place` that are somebody else's business.
  std::vector<std::string> ignored;
  std::vector<Destination> destinations;
  /// How the program's objects hold the destinations, for TensorFlow's object-based checkpoints. Keys are destinations'
  /// names.
  std::vector<tf::ObjectGraph::Node> objects;
};

struct Matches {
  /// For each destination, its saved value in the destination's dtype; null if there is none.
  std::vector<SourcePtr> sources;
  /// What is missing, unexpected or misshapen, a line for each kind, and the likely rename.
  std::vector<std::string> problems;
};

/// The elements of a piece of a tensor.
SourcePtr box_of(const Tensor& tensor, const Shape& start, const Shape& shape);

/// Reads no data, and changes nothing.
Matches match_destinations(const Checkpoint& checkpoint, const DestinationGroup& group, const RestoreOptions& options,
                           const Observer& observer = {});

/// Throws one MismatchError for all `problems`; for a partial restore, notes them.
void report_problems(const Checkpoint& checkpoint, const std::vector<std::string>& problems,
                     const RestoreOptions& options, const Observer& observer);

/// Reads and verifies Sources, keeping nothing, so that damage shows before any live value is overwritten.
void prove_readable(const std::vector<SourcePtr>& sources, const Observer& observer = {});

/// Fills live memory from Sources of `checkpoint`, once all of them have proved undamaged.
void overwrite(const Checkpoint& checkpoint, const std::vector<ReadRequest>& requests, const Observer& observer = {});

/// Fills each destination's memory from the tensor of its name. Changes nothing unless all fit and all are undamaged.
void restore(const Checkpoint& checkpoint, const std::vector<Destination>& destinations,
             const RestoreOptions& options = {}, const Observer& observer = {});

}  // namespace tensorkeep
