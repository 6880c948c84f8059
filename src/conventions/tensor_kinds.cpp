// Tells weights from buffers, and finds the weights that need special care.

#include <algorithm>
#include <unordered_set>

#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

struct KindOfLeaf {
  std::string_view leaf;
  TensorKind kind;
  /// Something else that the name must hold.
  std::string_view within;
};

// clang-format off
constexpr KindOfLeaf kKindsOfLeaves[] = {
    {"running_mean", TensorKind::kBuffer},                            // bn1.running_mean
    {"running_var", TensorKind::kVariance},                           // bn1.running_var
    {"moving_mean", TensorKind::kBuffer},                             // batch_normalization/moving_mean:0
    {"moving_variance", TensorKind::kVariance},                       // batch_normalization/moving_variance:0
    {"mean", TensorKind::kBuffer, "batch_stats/"},                    // batch_stats/BatchNorm_0/mean
    {"var", TensorKind::kVariance, "batch_stats/"},                   // batch_stats/BatchNorm_0/var
    {"2", TensorKind::kBuffer, "batch_normalization"},                // layers/batch_normalization/vars/2
    {"3", TensorKind::kVariance, "batch_normalization"},              // layers/batch_normalization/vars/3
    {"inv_freq", TensorKind::kBuffer},                                // rotary_emb.inv_freq
    {"mask", TensorKind::kBuffer},                                    // attn.causal_mask
    {"masked_bias", TensorKind::kBuffer},                             // h.0.attn.masked_bias
    {"_u", TensorKind::kUnitVector, "parametrizations."},             // fc.parametrizations.weight.0._u
    {"_v", TensorKind::kUnitVector, "parametrizations."},             // fc.parametrizations.weight.0._v
    {"vector_u", TensorKind::kUnitVector},                            // spectral_normalization/vector_u:0
    {"sn_u", TensorKind::kUnitVector},                                // spectral_normalization/sn_u:0
    {"u", TensorKind::kUnitVector, "/kernel/u"},                      // batch_stats/SpectralNorm_0/Dense_0/kernel/u
};

/// What torch.nn.utils.spectral_norm and its copies call the matrix beside "weight_u" and "weight_v". Without one of
/// these, "weight_v" is weight normalisation's, and has any length.
constexpr std::string_view kSpectralMatrices[] = {
    "_orig",  // conv.weight_orig
    "_bar",   // conv.module.weight_bar
};

/// The weights that llama.cpp's converter keeps in float32, besides vectors and all that is not called "weight".
constexpr std::string_view kGgmlFloat32Layers[] = {
    "ffn_gate_inp", "ffn_gate_inp_shexp",                             // blk.0.ffn_gate_inp.weight: an expert router
    "position_embd", "token_types",                                   // v.position_embd.weight
    "ssm_conv1d", "ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v",     // blk.0.ssm_conv1d.weight
    "shortconv.conv",                                                 // blk.0.shortconv.conv.weight
    "time_mix_first", "time_mix_w1", "time_mix_w2",                   // blk.0.time_mix_first.weight
    "time_mix_decay_w1", "time_mix_decay_w2", "time_mix_lerp_fused",  // blk.0.time_mix_decay_w1.weight
    "norm1", "norm2",                                                 // posnet.0.norm1.weight
    "altup_correct_coef", "altup_predict_coef",                       // blk.0.altup_correct_coef.weight
    "indexer.proj",                                                   // blk.0.indexer.proj.weight
};
// clang-format on

/// Whether `whole` is `word`, or ends in it after one of the separators.
bool ends_in_word(std::string_view whole, std::string_view word, std::string_view separators) {
  if (!whole.ends_with(word)) return false;
  return whole.size() == word.size() || separators.find(whole[whole.size() - word.size() - 1]) != std::string::npos;
}

TensorKind kind_from_name(const Tensor& tensor) {
  if (is_integer(tensor.dtype)) return tensor.count() == 1 ? TensorKind::kCounter : TensorKind::kBuffer;
  const std::string_view leaf = tensor_leaf(tensor.name);
  // GPT-2's causal mask: "h.0.attn.bias" of [1, 1, 1024, 1024].
  const Shape& shape = tensor.shape;
  const bool is_square_mask = shape.size() == 4 && shape[0] == 1 && shape[1] == 1 && shape[2] == shape[3];
  if (leaf == "bias" && is_square_mask && contains(tensor.name, "att")) return TensorKind::kBuffer;
  if (leaf == "weight" || leaf == "bias") return TensorKind::kWeight;
  for (const KindOfLeaf& row : kKindsOfLeaves) {
    if (ends_in_word(leaf, row.leaf, "_") && contains(tensor.name, row.within)) return row.kind;
  }
  return TensorKind::kWeight;
}

/// A pickled module keeps parameters and buffers apart, but the keys of its state dict have them side by side.
std::string state_dict_path(const Tensor& tensor) {
  return tensor.name_in_set.empty() ? tensor.name : text("{}/{}", tensor.weight_set, tensor.name_in_set);
}

void find_spectral_vectors(Checkpoint& checkpoint) {
  std::unordered_set<std::string> paths;
  for (Tensor& tensor : checkpoint.tensors) {
    if (tensor.shape.size() != 1 || (!tensor.name.ends_with("_u") && !tensor.name.ends_with("_v"))) continue;
    if (paths.empty()) {
      for (const Tensor& other : checkpoint.tensors) paths.insert(state_dict_path(other));
    }
    std::string stem = state_dict_path(tensor);
    stem.resize(stem.size() - 2);
    for (const std::string_view matrix : kSpectralMatrices) {
      if (!paths.contains(stem + "_u") || !paths.contains(stem + std::string(matrix))) continue;
      tensor.kind = TensorKind::kUnitVector;
      tensor.kind_evidence = Evidence::kChecked;
    }
  }
}

/// Keras 3 files variables by position. Its SpectralNormalization keeps the kernel of "X/layer/vars/0" once more as
/// "X/vars/0", and then the vector as the one row of "X/vars/1".
void find_keras_spectral_vectors(Checkpoint& checkpoint) {
  constexpr std::string_view kVector = "/vars/1";
  std::unordered_map<std::string_view, const Tensor*> index;
  for (Tensor& tensor : checkpoint.tensors) {
    if (tensor.shape.size() != 2 || tensor.shape[0] != 1 || !tensor.name.ends_with(kVector)) continue;
    if (index.empty()) index = checkpoint.by_name();
    const std::string wrapper = tensor.name.substr(0, tensor.name.size() - kVector.size());
    const auto own = index.find(wrapper + "/vars/0");
    const auto wrapped = index.find(wrapper + "/layer/vars/0");
    if (own == index.end() || wrapped == index.end() || own->second->shape != wrapped->second->shape) continue;
    tensor.kind = TensorKind::kUnitVector;
    tensor.kind_evidence = Evidence::kChecked;
  }
}

/// ZeRO-3 leaves each partitioned parameter with the shape [0], but buffers and small parameters stay whole. Some
/// models hold an empty parameter on purpose, to know their device, and that one is not a layer's "weight".
void find_placeholders(Checkpoint& checkpoint) {
  std::vector<Tensor*> empty;
  std::size_t weights = 0;
  for (Tensor& tensor : checkpoint.tensors) {
    if (tensor.role != Role::kModel || tensor.kind != TensorKind::kWeight || !is_float(tensor.dtype)) continue;
    ++weights;
    if (tensor.shape.size() == 1 && tensor.shape[0] == 0 && !contains(tensor.name, "dummy")) empty.push_back(&tensor);
  }
  const bool most_are_empty = empty.size() > 1 && 2 * empty.size() > weights;
  const bool a_layer_is_empty =
      std::ranges::any_of(empty, [](const Tensor* tensor) { return tensor_leaf(tensor->name) == "weight"; });
  if (!most_are_empty && !a_layer_is_empty) return;
  for (Tensor* tensor : empty) {
    tensor->kind = TensorKind::kPlaceholder;
    tensor->kind_evidence = Evidence::kChecked;
  }
}

bool ggml_needs_float32(const Tensor& tensor) {
  if (tensor.shape.size() < 2) return true;
  std::string_view layer = tensor.name;
  if (layer.ends_with(".lora_a") || layer.ends_with(".lora_b")) return false;
  if (!layer.ends_with(".weight")) return true;
  layer.remove_suffix(std::string_view(".weight").size());
  return layer.ends_with("_norm") ||
         std::ranges::any_of(kGgmlFloat32Layers, [&](std::string_view row) { return ends_in_word(layer, row, "."); });
}

}  // namespace

bool must_be_same_on_all_ranks(const Tensor& tensor) {
  if (tensor.role == Role::kOther || tensor.shape.empty()) return false;
  return kind_from_name(tensor) == TensorKind::kWeight || is_named_like_weight(tensor.name);
}

void decide_kinds(Checkpoint& checkpoint) {
  for (Tensor& tensor : checkpoint.tensors) {
    if (tensor.role == Role::kModel && tensor.kind == TensorKind::kWeight && tensor.kind_evidence != Evidence::kStated)
      tensor.kind = kind_from_name(tensor);
  }
  find_spectral_vectors(checkpoint);
  find_keras_spectral_vectors(checkpoint);
  find_placeholders(checkpoint);
}

void decide_float32_needs(Checkpoint& checkpoint) {
  if (checkpoint.framework != Framework::kGgml) return;
  for (Tensor& tensor : checkpoint.tensors) tensor.needs_float32 = ggml_needs_float32(tensor);
}

}  // namespace tensorkeep
