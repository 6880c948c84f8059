#include "conventions/tensor_facts.h"

#include <algorithm>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// "fc.weight", "model/weight".
bool is_named_as_in_pytorch(const Tensor& tensor) {
  const std::string_view name = tensor.name;
  return name == "weight" || name.ends_with(".weight") || name.ends_with("/weight");
}

/// "dense/kernel", "params.Dense_0.kernel", "w:0", "w/.ATTRIBUTES/VARIABLE_VALUE".
bool is_named_as_in_tensorflow_or_flax(const Tensor& tensor) {
  const std::string_view name = tensor.name;
  return name.ends_with("/kernel") || name.ends_with(":0") || contains(name, "/.ATTRIBUTES/") ||
         (name.starts_with("params.") && name.ends_with(".kernel"));
}

}  // namespace

std::string_view tensor_leaf(std::string_view name) {
  for (const std::string_view ending : {"/.ATTRIBUTES/VARIABLE_VALUE", ":0"}) {
    if (name.ends_with(ending)) name.remove_suffix(ending.size());
  }
  return name.substr(name.find_last_of("./") + 1);
}

void decide_facts(Checkpoint& checkpoint) {
  decide_kinds(checkpoint);
  decide_quantisation(checkpoint);
  decide_float32_needs(checkpoint);
  decide_inner_parts(checkpoint);
  for (Tensor& tensor : checkpoint.tensors) tensor.examined = true;
}

bool has_facts(const Checkpoint& checkpoint) {
  return checkpoint.parts && std::ranges::all_of(checkpoint.tensors, &Tensor::examined);
}

void ensure_facts(Checkpoint& checkpoint) {
  if (!has_facts(checkpoint)) decide_facts(checkpoint);
}

std::string_view framework_tag(const Checkpoint& checkpoint, bool assume_pytorch) {
  // Names outlive conversions, so they can overrule the format that the weights last lay in.
  const bool pytorch_names = std::ranges::any_of(checkpoint.tensors, is_named_as_in_pytorch);
  const bool other_names = !pytorch_names && std::ranges::any_of(checkpoint.tensors, is_named_as_in_tensorflow_or_flax);
  switch (checkpoint.framework) {
    case Framework::kPyTorch: return other_names ? "" : "pt";
    case Framework::kTensorFlow: return pytorch_names ? "" : "tf";
    case Framework::kFlax: return pytorch_names ? "" : "flax";
    case Framework::kUnknown: return pytorch_names || (assume_pytorch && !other_names) ? "pt" : "";
    default: return "";
  }
}

}  // namespace tensorkeep
