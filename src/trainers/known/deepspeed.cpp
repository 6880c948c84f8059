#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "global_step200/", with a file for each rank. "latest" is written once all ranks have saved.
class Deepspeed final : public Trainer {
 public:
  std::string_view name() const override { return "DeepSpeed"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    if (!folder.series.contains("global_step#") || !folder.has("latest")) return std::nullopt;
    return Reason{Evidence::kStated, "it has the file latest beside global_stepN"};
  }
};

}  // namespace

const Trainer& deepspeed_trainer() {
  static const Deepspeed kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
