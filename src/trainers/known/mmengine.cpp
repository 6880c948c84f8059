#include "tensorkeep/core/text.h"
#include "trainers/stored_values.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "epoch_3.pth" or "iter_4000.pth", "last_checkpoint", and copies such as "best_accuracy_top1_epoch_2.pth".
class Mmengine final : public Trainer {
 public:
  std::string_view name() const override { return "mmengine"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const bool has_saves = folder.series.contains("epoch_#.pth") || folder.series.contains("iter_#.pth");
    if (!has_saves || !folder.has("last_checkpoint")) return std::nullopt;
    return Reason{Evidence::kStated, "it has last_checkpoint beside epoch_N.pth or iter_N.pth"};
  }

  void read_save(const Checkpoint& checkpoint, Entry& entry, Listing& listing) const override {
    if (entry.counts == Counts::kSteps) {
      entry.logged_step = entry.step;
    } else {
      entry.logged_epoch = entry.step;
    }
    // The copy of the best is named for the metric.
    if (entry.name != listing.best_copy || !entry.name.starts_with("best_")) return;
    const std::size_t end = entry.name.rfind(entry.counts == Counts::kSteps ? "_iter_" : "_epoch_");
    const bool is_mmengines = !checkpoint.tree["meta"]["mmengine_version"].is_null();
    constexpr std::size_t kStart = std::string_view("best_").size();
    if (is_mmengines && end != std::string::npos && end > kStart)
      listing.metric = entry.name.substr(kStart, end - kStart);
  }
};

}  // namespace

const Trainer& mmengine_trainer() {
  static const Mmengine kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
