#pragma once

#include "formats/format.h"

namespace tensorkeep {

Format safetensors_format();

/// One safetensors file: its header, then the tensors in that order.
struct SafetensorsFile {
  std::string header;
  std::vector<const Tensor*> order;

  SafetensorsFile(std::span<const Tensor> tensors, const Value& metadata);
};

/// Takes from safetensors metadata the tree that our writer put there, if it still fits the tensors, and assigns roles.
void adopt_embedded_tree(Checkpoint& checkpoint);

}  // namespace tensorkeep
