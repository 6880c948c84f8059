#include "trainers/stored_values.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "epoch-3.pt" and "checkpoint-4000.pt", with copies such as "best-valid-loss.pt".
class Icefall final : public Trainer {
 public:
  std::string_view name() const override { return "icefall"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    if (folder.infos.contains("best-valid-loss.pt") || folder.infos.contains("best-train-loss.pt"))
      return Reason{Evidence::kGuessed, "it has a best-valid-loss.pt or a best-train-loss.pt"};
    if (folder.series.contains("epoch-#.pt") && folder.series.contains("checkpoint-#.pt"))
      return Reason{Evidence::kGuessed, "it has both epoch-N.pt and checkpoint-N.pt"};
    return std::nullopt;
  }

  Ownership owns(const std::string& series) const override {
    return series == "epoch-#.pt" || series == "checkpoint-#.pt" ? Ownership::kOwn : Ownership::kPossible;
  }

  bool files_record_steps() const override { return true; }

  void describe(const RunFolder& /*folder*/, std::vector<Entry>& entries) const override {
    for (Entry& entry : entries) {
      if (entry.name.starts_with("checkpoint-")) entry.counts = Counts::kSteps;
    }
  }

  /// It records only the best loss so far, and the epoch that had it.
  void read_save(const Checkpoint& checkpoint, Entry& entry, Listing& listing) const override {
    Trainer::read_save(checkpoint, entry, listing);
    const auto loss = stored_number(checkpoint, checkpoint.tree["best_valid_loss"]);
    if (loss && entry.epoch && checkpoint.tree["best_valid_epoch"] == Value(*entry.epoch))
      entry.metrics["valid_loss"] = *loss;
  }
};

}  // namespace

const Trainer& icefall_trainer() {
  static const Icefall kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
