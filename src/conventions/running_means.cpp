#include "conventions/running_means.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep {

bool is_saved_by_epoch(std::string_view name) { return name.starts_with("epoch-"); }

std::int64_t batches_in_running_mean(const Checkpoint& save) {
  const Value& batches = save.tree["batch_idx_train"];
  const Value& period = save.tree["average_period"];
  const bool has_counters = batches.is(Value::Kind::kInt) && period.is(Value::Kind::kInt) && period.integer() > 0;
  if (save.tree[kRunningMeanPart].is_null() || !has_counters)
    fail("{}: --all-batches needs icefall's {}, batch_idx_train and average_period, and it lacks one", save.path,
         kRunningMeanPart);
  return batches.integer() / period.integer() * period.integer();
}

}  // namespace tensorkeep
