// The roles that names suggest. In each table, "#" starts an example.

#include "conventions/roles.h"
#include "core/pattern.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kOptimizerPaths = R"((?x)
      ^(\w*_)?(?i:optim|optimizer|optimiser)s?(_\w*|\d*)/                       # g_optimizer/state/0/exp_avg
    | ^(\w*_)?opt_state\w*/                                                     # gen_opt_state/0/mu
    | ^(?i: opts?(_?\d+)? | opt_(?&network)\d* | (?&network)\d*_opt )/          # opt_g/m, D_opt/m
    | ^state/\d+/(exp_\w+|momentum_buffer|step|square_avg|sum)$                 # state/0/exp_avg
    | /state/[^/]+/(exp_avg\w*|momentum_buffer)$                                # adam/state/fc.weight/exp_avg
    | /\.OPTIMIZER_SLOT/                                                        # w/.OPTIMIZER_SLOT/optimizer/m
    | (^|/)(opt_state|param_groups)/                                            # state/opt_state/0/mu
    | /(\w*_)?optimizer/(.*/)?\.ATTRIBUTES/                                     # agent/_optimizer/iter/.ATTRIBUTES/
    | ^(training(_\d+)?/)?((?&algorithm)|SGD)(_\d+)?/                           # training/Adam/beta_1
    | /((?&algorithm)|Momentum|adam_[mv]|adafactor_(m|v[rc]?))(_\d+)?(:0)?$     # dense/kernel/Adam_1
    | (^|/)(beta[12]_power|current_loss_scale|good_steps)(_\d+)?(:0)?$          # beta1_power
    (?(DEFINE)
      (?<network> (?i)[gd]|gen|generator|disc?|discriminator|actor|critic)
      (?<algorithm> (Adam|AdamW|AdamWeightDecay|Nadam|Adamax|RMS[Pp]rop|Adagrad|Adadelta|Ftrl|Adafactor\w*|LAMB)
                    (Optimizer)?)))";

constexpr std::string_view kOtherPaths = R"((?x)
      ^(\w*_)?(schedulers?|rng|rng_states?|random_states?)(_state\w*)?[/\\]     # lr_scheduler/base_lrs/0
    | ^(\w*_)?(callbacks|loops|metrics|hyper_parameters)(_state\w*)?[/\\]       # callbacks/ModelCheckpoint/best
    | ^(\w*_)?data_?loaders?(_state\w*)?/                                       # dataloader/dp_rank_0
    | ^(\w*_)?scaler(_state\w*)?[/\\]                                           # grad_scaler/scale,
      (?!.*\b(weights?|kernel|bias(es)?|gamma|beta|moving_\w+)\b)               # but not up_scaler/conv/kernel
    | ^(global_step|step|save_counter|rng|rng_state)($|/\.ATTRIBUTES/)          # save_counter/.ATTRIBUTES/
    | ^_CHECKPOINTABLE_OBJECT_GRAPH$
    | /global_step$                                                             # tower_0/global_step
    | ^train_state[./](step|ntokens_seen|log_steps|global_\w+_losses)$          # torchtitan: train_state/step
)";

/// For a state whose keys were joined with dots, as a distributed checkpoint's are.
constexpr std::string_view kFlattenedOptimizers = R"((?x)
      (\w*_)?(optim|optimizer|optimiser)s?(_\w*|\.?\d+)?\.(state|param_groups)\.  # optimizer.state.0.exp_avg
    | (chained_\d+\.)?optimizer\.(distributed|state)\.                          # Megatron: optimizer.distributed.dp_0
)";

/// Parameters that are filed under their optimizer.
constexpr std::string_view kOptimizedParameters = R"((?x)
      ^optimizer/target/                                                        # Old Flax: optimizer/target/kernel
    | /_trainable_variables/\d+/\.ATTRIBUTES/                                   # Keras 3, in a TensorFlow checkpoint
)";

Role role_from_path(std::string_view name) {
  static const Pattern kOptimizer(kOptimizerPaths);
  static const Pattern kOther(kOtherPaths);
  if (kOptimizer.search(name)) return is_optimized_parameter(name) ? Role::kModel : Role::kOptimizer;
  return kOther.search(name) ? Role::kOther : Role::kModel;
}

/// Most names of most files come here, and few of them get as far as a pattern.
Role role_from_dotted_name(std::string_view name) {
  if (name.starts_with("train_state.")) return role_from_path(name);
  if (!contains(name, "optim")) return Role::kModel;
  static const Pattern kOptimizer(kFlattenedOptimizers);
  return kOptimizer.match(name) ? Role::kOptimizer : Role::kModel;
}

}  // namespace

Role role_from_name(std::string_view name) {
  if (name.starts_with(kRanksKey)) return Role::kOther;
  if (!contains(name, "/") && contains(name, ".")) return role_from_dotted_name(name);
  return role_from_path(name);
}

bool is_optimized_parameter(std::string_view name) {
  static const Pattern kParameter(kOptimizedParameters);
  return kParameter.search(name).has_value();
}

bool is_named_like_weight(std::string_view name) {
  static const Pattern kWeight(R"((^|[./_])(weight|bias|kernel|embeddings?)$)");
  return kWeight.search(name).has_value();
}

}  // namespace tensorkeep
