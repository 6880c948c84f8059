#include "tensorkeep/ops/cast.h"

#include <map>

#include "tensorkeep/core/numbers.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

void require_plain_numbers(const Checkpoint& checkpoint, const Tensor& tensor, std::string_view verb) {
  // Quantisers that store plain integers: GPTQ and AWQ pack them, and bitsandbytes keeps the weight's own name.
  const bool packed =
      is_integer(tensor.dtype) && tensor.shape.size() >= 2 &&
      (tensor.name.ends_with("weight") || tensor.name.ends_with("weight_packed") || tensor.name.ends_with("kernel"));
  if (kind_of(tensor.dtype) != DTypeKind::kQuantised && !tensor.encoded && !packed) return;
  fail("{}: tensor {} is {}, so it cannot be {}\n  hint: start from the unquantised checkpoint, or --drop the tensor",
       checkpoint.path, quote(tensor.name),
       tensor.encoded ? "a part of a sparse or quantised tensor" : text("quantised ({})", name_of(tensor.dtype)), verb);
}

void require_float_dtype(DType dtype) {
  if (!is_float(dtype))
    fail("cannot cast to {}\n  hint: the dtype may be float64, float32, float16 or bfloat16", name_of(dtype));
}

std::vector<std::string> convert_tensors(Checkpoint& checkpoint, const std::function<DType(const Tensor&)>& new_dtype) {
  std::map<std::tuple<SourcePtr, DType, DType>, SourcePtr> shared;
  std::vector<std::string> names;
  for (Tensor& tensor : checkpoint.tensors) {
    const DType dtype = new_dtype(tensor);
    if (dtype == tensor.dtype) continue;
    SourcePtr& source = shared[{tensor.source, tensor.dtype, dtype}];
    if (!source) {
      source = converted(tensor.source, component_of(tensor.dtype), component_of(dtype),
                         text("{}: tensor {}", checkpoint.path, quote(tensor.name)));
    }
    tensor.source = source;
    tensor.dtype = dtype;
    names.push_back(tensor.name);
  }
  return names;
}

Checkpoint cast(Checkpoint checkpoint, DType dtype, const Observer& observer) {
  require_float_dtype(dtype);
  std::size_t spared = 0;
  std::size_t vectors = 0;
  const auto names = convert_tensors(checkpoint, [&](const Tensor& tensor) {
    const bool floating = can_widen(tensor.dtype) && !is_integer(tensor.dtype);
    spared += floating && tensor.role != Role::kModel && tensor.dtype != dtype;
    if (tensor.role != Role::kModel) return tensor.dtype;
    if (!floating) require_plain_numbers(checkpoint, tensor, "cast");
    if (floating && checkpoint.format == "gguf" && tensor.shape.size() < 2 && dtype != DType::kFloat32) {
      vectors += tensor.dtype != dtype;
      return tensor.dtype;
    }
    return floating ? dtype : tensor.dtype;
  });
  observer.note(text("cast {} to {}{}", count_of(names.size(), "tensor"), name_of(dtype),
                     spared ? text("; {} that are not the model's keep their dtype", spared) : ""));
  if (vectors > 0)
    observer.note(text("did not cast {}: llama.cpp needs norms and biases in float32",
                       count_of(vectors, "one-dimensional tensor")));
  return checkpoint;
}

}  // namespace tensorkeep
