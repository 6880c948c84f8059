#include "tensorkeep/ops/cast.h"

#include <map>
#include <unordered_set>

#include "core/numbers.h"
#include "core/pattern.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

std::string_view layer_of(std::string_view name) { return name.substr(0, name.find_last_of("./") + 1); }

}  // namespace

void require_plain_numbers(const Checkpoint& checkpoint, std::string_view verb, bool only_casting) {
  static const Pattern kScale(R"((?i)(scale|absmax|zeros)[^./]*$)");
  static const Pattern kCodes(R"((weight|weight_packed|kernel)$)");
  static const Pattern kTable(R"((mask|bias|index|indices|ids)$)");
  std::unordered_set<std::string_view> scaled_layers;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (kScale.search(tensor.name)) scaled_layers.insert(layer_of(tensor.name));
  }
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.role != Role::kModel) continue;
    const bool scaled = scaled_layers.contains(layer_of(tensor.name));
    // Quantisers that store plain integers keep the weight's own name, or put scales beside it.
    const bool packed =
        is_integer(tensor.dtype) && tensor.dtype != DType::kBool && tensor.shape.size() >= 2 &&
        (kCodes.search(tensor.name) || (scaled && size_of(tensor.dtype) == 1 && !kTable.search(tensor.name)));
    const bool quantised =
        kind_of(tensor.dtype) == DTypeKind::kQuantised && !(only_casting && can_widen(tensor.dtype) && !scaled);
    // A sparse tensor's values can be cast on their own.
    const bool encoded = tensor.encoded && !(only_casting && is_float(tensor.dtype));
    if (!packed && !quantised && !encoded) continue;
    fail("{}: tensor {} is {}, so it cannot be {}\n  hint: start from the unquantised checkpoint, or --drop the tensor",
         checkpoint.path, quote(tensor.name),
         encoded ? "a part of a sparse or quantised tensor" : text("quantised ({})", name_of(tensor.dtype)), verb);
  }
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
  require_plain_numbers(checkpoint, "cast", true);
  const auto names = convert_tensors(checkpoint, [&](const Tensor& tensor) {
    const bool floating = can_widen(tensor.dtype) && !is_integer(tensor.dtype);
    spared += floating && tensor.role != Role::kModel && tensor.dtype != dtype;
    if (tensor.role != Role::kModel) return tensor.dtype;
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
