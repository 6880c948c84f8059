#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "model_0004999.pth", named for the iteration from 0, with "last_checkpoint" and "model_final.pth".
class Detectron2 final : public Trainer {
 public:
  std::string_view name() const override { return "detectron2"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    if (!folder.series.contains("model_#.pth") || !folder.has("last_checkpoint")) return std::nullopt;
    return Reason{Evidence::kStated, "it has last_checkpoint beside model_N.pth"};
  }

  void describe(const RunFolder& /*folder*/, std::vector<Entry>& entries) const override {
    for (Entry& entry : entries) entry.counts = Counts::kSteps;
  }
};

}  // namespace

const Trainer& detectron2_trainer() {
  static const Detectron2 kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
