#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "iter_0000200/", up to the one in "latest_checkpointed_iteration.txt". verl keeps that file too.
class Megatron final : public Trainer {
 public:
  std::string_view name() const override { return "Megatron"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    if (!folder.series.contains("iter_#") || !folder.has("latest_checkpointed_iteration.txt")) return std::nullopt;
    return Reason{Evidence::kStated, "it has latest_checkpointed_iteration.txt beside iter_N"};
  }
};

}  // namespace

const Trainer& megatron_trainer() {
  static const Megatron kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
