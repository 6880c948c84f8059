// Finds the tensors that hold codes, by the scales that lie beside them.

#include <algorithm>
#include <unordered_map>

#include "conventions/tensor_facts.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

enum class CodeTypes : std::uint8_t {
  kAny,       ///< Even floats: FSDP can only shard those, so some quantisers store their bytes as such.
  kNotFloat,  ///< With a float weight beside it, the scale is that of a training which only simulates quantisation.
};

/// If one name is STEM + `codes` and another is STEM + `scale`, the first holds codes. The first row that fits names
/// the scheme.
struct QuantisationScheme {
  std::string_view name;
  std::string_view codes;
  std::string_view scale;
  CodeTypes types;
};

// clang-format off
constexpr QuantisationScheme kQuantisationSchemes[] = {
    {"bitsandbytes 4-bit", "", ".absmax", CodeTypes::kAny},                     // fc.weight, fc.weight.absmax
    {"bitsandbytes 4-bit", "", ".quant_map", CodeTypes::kAny},                  // fc.weight.quant_map
    {"bitsandbytes 4-bit", "", ".nested_absmax", CodeTypes::kAny},              // fc.weight.nested_absmax
    {"bitsandbytes 4-bit", "", ".nested_quant_map", CodeTypes::kAny},           // fc.weight.nested_quant_map
    {"bitsandbytes 4-bit", "", ".quant_state.bitsandbytes__nf4", CodeTypes::kAny},  // Its settings, as JSON
    {"bitsandbytes 4-bit", "", ".quant_state.bitsandbytes__fp4", CodeTypes::kAny},  //
    {"bitsandbytes 8-bit", "weight", "SCB", CodeTypes::kNotFloat},              // fc.weight, fc.SCB
    {"AQLM", "codes", "codebooks", CodeTypes::kNotFloat},                       // fc.codes, fc.codebooks
    {"AQLM", "codes", "scales", CodeTypes::kNotFloat},                          // fc.scales
    {"GPTQ or AWQ", "qweight", "scales", CodeTypes::kAny},                      // fc.qweight, fc.scales
    {"GPTQ or AWQ", "qweight", "qzeros", CodeTypes::kAny},                      // fc.qzeros
    {"EXL2", "q_weight", "q_scale", CodeTypes::kAny},                           // fc.q_weight, fc.q_scale
    {"HQQ", "W_q", "scale", CodeTypes::kAny},                                   // fc.W_q, fc.scale
    {"HQQ", "W_q", "zero", CodeTypes::kAny},                                    // fc.zero
    {"MXFP4", "blocks", "scales", CodeTypes::kNotFloat},                        // down_proj_blocks, down_proj_scales
    {"MLX", "weight", "scales", CodeTypes::kNotFloat},                          // fc.weight, fc.scales
    {"quanto", "._data", "._scale", CodeTypes::kNotFloat},                      // fc.weight._data, fc.weight._scale
    {"compressed-tensors", "weight_packed", "weight_scale", CodeTypes::kAny},   // fc.weight_packed, fc.weight_scale
    {"compressed-tensors, sparse", "compressed", "bitmask", CodeTypes::kAny},   // fc.compressed, fc.bitmask
    {"scaled by block", "", "_scale_inv", CodeTypes::kNotFloat},                // fc.weight, fc.weight_scale_inv
    {"scaled", "", "_scale", CodeTypes::kNotFloat},                             // fc.weight, fc.weight_scale
};
// clang-format on

using TensorsByName = std::unordered_map<std::string_view, Tensor*>;

/// What is found for each tensor of codes.
using Quantisations = std::unordered_map<Tensor*, Quantisation>;

const std::string& stored_name_of(const Tensor& tensor) {
  return tensor.stored_name.empty() ? tensor.name : tensor.stored_name;
}

bool may_hold_codes(const Tensor& tensor, CodeTypes types) {
  if (types == CodeTypes::kAny) return true;
  return !is_float(component_of(tensor.dtype)) && tensor.dtype != DType::kBool && tensor.count() > 1;
}

void find_known_schemes(Checkpoint& checkpoint, Quantisations& found) {
  TensorsByName index;
  for (Tensor& scale : checkpoint.tensors) {
    if (scale.name.ends_with(".weight") || scale.name.ends_with(".bias")) continue;
    for (const QuantisationScheme& scheme : kQuantisationSchemes) {
      if (!scale.name.ends_with(scheme.scale)) continue;
      if (index.empty()) {
        for (Tensor& tensor : checkpoint.tensors) index.emplace(tensor.name, &tensor);
      }
      const std::string stem = scale.name.substr(0, scale.name.size() - scheme.scale.size());
      const auto codes = index.find(stem + std::string(scheme.codes));
      if (codes == index.end() || !may_hold_codes(*codes->second, scheme.types)) continue;
      const Quantisation first{.scheme = std::string(scheme.name), .evidence = Evidence::kChecked};
      found.try_emplace(codes->second, first).first->second.scales.push_back(stored_name_of(scale));
      scale.kind = TensorKind::kScale;
      scale.kind_evidence = Evidence::kChecked;
      break;
    }
  }
}

/// "fc." for "fc.weight".
std::string_view layer_of(std::string_view name) { return name.substr(0, name.find_last_of("./") + 1); }

bool ends_in_any(std::string_view name, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

using ScalesByLayer = std::unordered_map<std::string_view, std::vector<std::string>>;

ScalesByLayer likely_scales(const Checkpoint& checkpoint) {
  ScalesByLayer scales;
  for (const Tensor& tensor : checkpoint.tensors) {
    const std::string_view layer = layer_of(tensor.name);
    const std::string leaf = lower(std::string_view(tensor.name).substr(layer.size()));
    if (contains(leaf, "scale") || contains(leaf, "absmax") || contains(leaf, "zeros"))
      scales[layer].push_back(stored_name_of(tensor));
  }
  return scales;
}

/// Quantisers that have no row keep the weight's own name for its integers, or put something like a scale in its layer.
void find_other_schemes(Checkpoint& checkpoint, Quantisations& found) {
  std::optional<ScalesByLayer> scales;
  for (Tensor& tensor : checkpoint.tensors) {
    const bool is_narrow = kind_of(tensor.dtype) == DTypeKind::kQuantised;
    const bool is_integer_matrix = is_integer(tensor.dtype) && tensor.dtype != DType::kBool && tensor.shape.size() >= 2;
    if ((!is_narrow && !is_integer_matrix) || found.contains(&tensor)) continue;
    if (!scales) scales = likely_scales(checkpoint);
    const std::vector<std::string>& beside = (*scales)[layer_of(tensor.name)];
    const bool named_as_weight = is_integer_matrix && ends_in_any(tensor.name, {"weight", "weight_packed", "kernel"});
    const bool is_table = ends_in_any(tensor.name, {"mask", "bias", "index", "indices", "ids"});
    const bool is_scaled = !beside.empty() && (is_narrow || (size_of(tensor.dtype) == 1 && !is_table));
    if (named_as_weight || is_scaled) found.emplace(&tensor, Quantisation{.scales = beside});
  }
}

/// A run holds a tensor subclass as the tensors inside it: "fc.weight/tensorkeep_inner/qdata". Only its class knows
/// what they mean.
void find_inner_tensors(Checkpoint& checkpoint, Quantisations& found) {
  for (Tensor& tensor : checkpoint.tensors) {
    if (contains(tensor.name, "/tensorkeep_inner/"))
      found.try_emplace(&tensor, Quantisation{.scheme = "a PyTorch tensor subclass", .evidence = Evidence::kStated});
  }
}

}  // namespace

void decide_quantisation(Checkpoint& checkpoint) {
  Quantisations found;
  find_inner_tensors(checkpoint, found);
  find_known_schemes(checkpoint, found);
  find_other_schemes(checkpoint, found);
  // Codes stay codes once their scales have been dropped, so an earlier finding stands.
  for (auto& [tensor, quantisation] : found) {
    if (!tensor->quantisation) tensor->quantisation = std::make_shared<Quantisation>(std::move(quantisation));
  }
}

}  // namespace tensorkeep
