#pragma once

#include <string>
#include <vector>

#include "tensorkeep/core/model.h"
#include "tensorkeep/tasks/save.h"

namespace tensorkeep {

/// Makes one forward pass, from a file of named arrays to another. Returns the outputs.
Checkpoint forward(Model& model, const std::string& inputs, const std::string& output, const SaveOptions& options = {},
                   const Context& context = {});

/// Gives each port the tensor of its name, in its dtype. A lone tensor fits a lone port by any name.
/// Throws MismatchError, listing the ports, if one is missing or misshapen, or, unless allowed, left over.
std::vector<Tensor> fit_inputs(const Checkpoint& given, const std::vector<Port>& ports, bool allow_more = false);

/// Seeded values: floats from a normal distribution, integers of 0 or 1. Throws Error if a port's rank is unknown.
std::vector<Tensor> random_inputs(const std::vector<Port>& ports);

}  // namespace tensorkeep
