#include "conventions/wrappers.h"

#include <algorithm>

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kInnerWrappers[] = {
    "_orig_mod.",                   // torch.compile: _orig_mod.fc.weight
    "_fsdp_wrapped_module.",        // FSDP: layers.0._fsdp_wrapped_module.fc.weight
    "_checkpoint_wrapped_module.",  // Activation checkpointing: layers.0._checkpoint_wrapped_module.fc.weight
};

constexpr std::string_view kOuterWrappers[] = {
    "module.",           // DataParallel, DistributedDataParallel, AveragedModel, timm's ModelEma: module.fc.weight
    "_forward_module.",  // Lightning's strategies: _forward_module.fc.weight
};

}  // namespace

bool has_inner_wrapper(std::string_view name) {
  // Each of them holds this, and few names do.
  if (!contains(name, "_mod")) return false;
  return std::ranges::any_of(kInnerWrappers, [&](std::string_view wrapper) { return contains(name, wrapper); });
}

std::string without_inner_wrappers(std::string_view name) {
  if (!has_inner_wrapper(name)) return std::string(name);
  std::string result;
  while (!name.empty()) {
    const std::size_t separator = name.find_first_of("./");
    const std::string_view word = separator == std::string_view::npos ? name : name.substr(0, separator + 1);
    if (std::ranges::count(kInnerWrappers, word) == 0) result += word;
    name.remove_prefix(word.size());
  }
  return result;
}

std::span<const std::string_view> outer_wrappers() { return kOuterWrappers; }

std::string without_wrappers(std::string_view name) {
  std::string result = without_inner_wrappers(name);
  // A state dict's key starts after the path of the state dict.
  const std::size_t key = result.rfind('/') + 1;
  while (true) {
    const auto* wrapper = std::ranges::find_if(kOuterWrappers, [&](std::string_view start) {
      return std::string_view(result).substr(key).starts_with(start);
    });
    if (wrapper == std::end(kOuterWrappers)) return result;
    result.erase(key, wrapper->size());
  }
}

std::string with_todays_norm_names(const std::string& name) {
  return replace_all(replace_all(name, "LayerNorm.gamma", "LayerNorm.weight"), "LayerNorm.beta", "LayerNorm.bias");
}

std::string with_old_weight_norm(const std::string& name) {
  constexpr std::string_view kStart = "parametrizations.";
  const std::size_t at = name.rfind(kStart);
  if (at == std::string::npos || (!name.ends_with(".original0") && !name.ends_with(".original1"))) return name;
  const std::size_t weight = at + kStart.size();
  return name.substr(0, at) + name.substr(weight, name.rfind('.') - weight) + (name.back() == '0' ? "_g" : "_v");
}

}  // namespace tensorkeep
