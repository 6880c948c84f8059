#pragma once

#include <string>
#include <string_view>

#include "tensorkeep/core/checkpoint.h"

// Decides what each tensor is, given its role. This runs for every file that is opened, so it compares the starts and
// ends of names, and uses no patterns.

namespace tensorkeep {

/// Decides every tensor's facts but its role, and the checkpoint's parts.
void decide_facts(Checkpoint& checkpoint);

/// False for a checkpoint that was built by hand, or that has been given tensors which were.
bool has_facts(const Checkpoint& checkpoint);
/// decide_facts(), unless it has them.
void ensure_facts(Checkpoint& checkpoint);

/// What Hugging Face's loaders look for under "format" in a safetensors file: "pt", "tf" or "flax". Empty if it is
/// none of these, or if nothing tells. With `assume_pytorch`, names that tell nothing count as PyTorch's.
std::string_view framework_tag(const Checkpoint& checkpoint, bool assume_pytorch);

/// Of a tensor that each rank has saved whole. Running statistics, generators and losses are each rank's own.
bool must_be_same_on_all_ranks(const Tensor& tensor);

/// The steps of decide_facts(), in order.
void decide_kinds(Checkpoint& checkpoint);
void decide_quantisation(Checkpoint& checkpoint);
void decide_float32_needs(Checkpoint& checkpoint);
void decide_inner_parts(Checkpoint& checkpoint);

/// The last word of a name: "kernel" for "dense.kernel", "dense/kernel:0" and
/// "dense/kernel/.ATTRIBUTES/VARIABLE_VALUE".
std::string_view tensor_leaf(std::string_view name);

}  // namespace tensorkeep
