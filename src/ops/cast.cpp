#include "tensorkeep/ops/cast.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "conventions/tensor_facts.h"
#include "core/numbers.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/statistics.h"

namespace tensorkeep {
namespace {

/// The eight-bit ones too.
bool is_any_float(DType dtype) { return can_widen(dtype) && !is_integer(dtype); }

/// Completes "the tensor is ...". Empty if its numbers mean what they say.
std::string why_not_plain(const Tensor& tensor, bool only_casting) {
  // A sparse tensor's values can be cast on their own.
  if (tensor.encoded && !(only_casting && is_float(tensor.dtype))) return "a part of a sparse or quantised tensor";
  const Quantisation* known = tensor.quantisation.get();
  if (known && !known->scheme.empty()) {
    return text("quantised ({}, stored as {}, with {})", known->scheme, name_of(tensor.dtype),
                some_of(known->scales, 1));
  }
  const bool is_coarse = kind_of(tensor.dtype) == DTypeKind::kQuantised && !(only_casting && can_widen(tensor.dtype));
  if (known || is_coarse) return text("quantised ({})", name_of(tensor.dtype));
  return "";
}

bool has_scales_left(const Tensor& codes, const std::unordered_set<std::string_view>& stored_names) {
  return codes.quantisation && std::ranges::any_of(codes.quantisation->scales, [&](const std::string& scale) {
           return stored_names.contains(scale);
         });
}

void refuse_codes(const Checkpoint& checkpoint, std::string_view verb, bool only_casting) {
  std::unordered_set<std::string_view> stored_names;
  for (const Tensor& tensor : checkpoint.tensors)
    stored_names.insert(tensor.stored_name.empty() ? tensor.name : tensor.stored_name);
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.role != Role::kModel) continue;
    const std::string cause = why_not_plain(tensor, only_casting);
    if (cause.empty()) continue;
    // Whoever drops the scales of eight-bit floats asks for those floats as they are.
    if (only_casting && !tensor.encoded && is_any_float(tensor.dtype) && !is_float(tensor.dtype) &&
        !has_scales_left(tensor, stored_names)) {
      continue;
    }
    fail(
        "{}: tensor {} is {}, so it cannot be {}\n  hint: start from the unquantised checkpoint, give --dequantize, or "
        "--drop the tensor",
        checkpoint.path, quote(tensor.name), cause, verb);
  }
}

}  // namespace

void require_plain_numbers(const Checkpoint& checkpoint, std::string_view verb, bool only_casting) {
  if (has_facts(checkpoint)) {
    refuse_codes(checkpoint, verb, only_casting);
    return;
  }
  Checkpoint examined = checkpoint;
  decide_facts(examined);
  refuse_codes(examined, verb, only_casting);
}

DType dtype_after_cast(const Tensor& tensor, DType wanted) {
  if (tensor.role != Role::kModel || !is_any_float(tensor.dtype)) return tensor.dtype;
  if (tensor.needs_float32 && wanted != DType::kFloat32) return tensor.dtype;
  return wanted;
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
  ensure_facts(checkpoint);
  require_plain_numbers(checkpoint, "cast", true);
  require_full_weights(checkpoint, "cast");
  const auto names = convert_tensors(checkpoint, [&](const Tensor& tensor) { return dtype_after_cast(tensor, dtype); });
  std::vector<std::string> not_of_model;
  std::vector<std::string> needed_wide;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (!is_any_float(tensor.dtype) || tensor.dtype == dtype) continue;
    if (tensor.role == Role::kModel) {
      needed_wide.push_back(tensor.name);
    } else {
      not_of_model.push_back(tensor.name);
    }
  }
  observer.tally(text("cast to {}", name_of(dtype)), "tensor", names);
  observer.tally("of training state not cast", "tensor", not_of_model);
  if (!needed_wide.empty()) {
    observer.note(text("did not cast {} that llama.cpp needs in float32: {}", count_of(needed_wide.size(), "tensor"),
                       some_of(needed_wide)));
  }
  return checkpoint;
}

}  // namespace tensorkeep
