// JAX's trees keep no classes, so what is no weight in them is told by its neighbours and its dtype.

#include <set>

#include "conventions/roles.h"
#include "core/pattern.h"

namespace tensorkeep {
namespace {

/// Optax keeps a count of steps beside its moments: "1/0/count", "1/0/mu/Dense_0/kernel".
std::set<std::string_view> optax_states_in(const Checkpoint& checkpoint) {
  static const Pattern kCount(R"(((?:.*/)?)count(/value)?$)");
  static const Pattern kMoment(R"(((?:.*?/)??)(mu|nu|v_row|v_col|exp_avg)/)");
  std::set<std::string_view> counted;
  for (const Tensor& tensor : checkpoint.tensors) {
    const auto count = tensor.shape.empty() && is_integer(tensor.dtype) ? kCount.match(tensor.name) : std::nullopt;
    if (count) counted.insert((*count)[1]);
  }
  std::set<std::string_view> states;
  for (const Tensor& tensor : checkpoint.tensors) {
    const auto moment = counted.empty() ? std::nullopt : kMoment.match(tensor.name);
    if (moment && counted.contains((*moment)[1])) states.insert((*moment)[1]);
  }
  return states;
}

Role role_in_jax_tree(const Tensor& tensor, const std::set<std::string_view>& optax_states) {
  static const Pattern kOptimizer(R"((?x)
        ^tx_state/                                # tx_state/0/trace/Dense_0/kernel
      | ^(\d+/)+(trace/|count$)                   # The second of (params, opt_state): 1/0/trace/Dense_0/kernel
  )");
  static const Pattern kSlot(R"((count|mu|nu|v|v_row|v_col|exp_avg\w*)(/|$))");
  static const Pattern kBookkeeping(R"((?x)
        (^|/)dynamic_scale/                       # dynamic_scale/scale
      | ^(\w+/)?(step|epoch)(/value)?$            # nnx: 1/step/value
      | ^((train|val|eval|best)_)?(loss|acc|accuracy|metric)$ | ^(lr|learning_rate)$
  )");
  static const Pattern kGenerator(R"((^|[/_])(rngs?|keys?)(/|$))");
  const auto lies_in = [&](std::string_view state) {
    return tensor.name.starts_with(state) && kSlot.match(std::string_view(tensor.name).substr(state.size()));
  };
  if (std::ranges::any_of(optax_states, lies_in) || kOptimizer.search(tensor.name)) return Role::kOptimizer;
  if (tensor.shape.empty() && kBookkeeping.search(tensor.name)) return Role::kOther;
  return tensor.dtype == DType::kUInt32 && kGenerator.search(tensor.name) ? Role::kOther : Role::kModel;
}

}  // namespace

void assign_jax_roles(Checkpoint& checkpoint) {
  const std::set<std::string_view> optax_states = optax_states_in(checkpoint);
  for (Tensor& tensor : checkpoint.tensors) {
    tensor.role = role_from_name(tensor.name);
    if (tensor.role == Role::kModel) tensor.role = role_in_jax_tree(tensor, optax_states);
  }
}

}  // namespace tensorkeep
