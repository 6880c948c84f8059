#include "conventions/training_state.h"

#include "core/pattern.h"

namespace tensorkeep {

bool names_optimizer_slot(std::string_view tensor_name) {
  static const Pattern kSlot(R"((?x) (?: ^ | [/.] ) (?:
        (max_)? exp_avg \w* | exp_inf | mu_product | step   # Adam and its kin, Adafactor in Transformers
      | momentum(_buffer)? | square_avg | grad_avg | acc_delta | sum | RMS | row_var | col_var | variance
      | state[12] | qmap[12] | (abs|new_)? max[12] | unorm_vec  # bitsandbytes
      | mu | nu | trace | count | v_row | v_col               # optax: opt_state/0/mu/params/Dense_0/kernel
      | m | v | vhat | velocity                               # Keras 2, and optimizers written by hand
      ) (?: $ | / ))");
  return kSlot.search(tensor_name).has_value();
}

bool lies_under_optimizer(std::string_view tensor_name) {
  static const Pattern kKey(R"((?i)(optim(i[sz]er)?s?|opt_state)(_?\d+|_state(_dict)?)?/)");
  return kKey.match(tensor_name).has_value();
}

bool surely_names_state(std::string_view name) {
  static const Pattern kState(R"((?ix) (?<![a-z]) (?:
        optim(i[sz]er)?s? | sched(uler)?s?       # optimizer.pt, lr_scheduler.bin
      | rng | random_states?                     # rng_state_0.pth, random_states_0.pkl
      | sampler | dl_state | data_?loader        # sampler.bin, dl_state_dict.bin
      ) (?![a-z]))");
  return kState.search(name).has_value();
}

bool marks_indivisible_save(std::string_view name) { return name == "CKPT.yaml" || name == "_CHECKPOINT_METADATA"; }

}  // namespace tensorkeep
