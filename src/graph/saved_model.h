#pragma once

#include "graph/freezer.h"
#include "io/output.h"

namespace tensorkeep::tf {

/// A SavedModel for TensorFlow Serving, with a signature for each of the ends, and only the variables that they need.
/// It is in TensorFlow 1's layout, which every version loads: a graph and a saver, with no Python objects.
OutputPlan plan_saved_model(Inference inference, const std::string& folder);

}  // namespace tensorkeep::tf
