#include "trainers/stored_values.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "checkpoint-3.pth.tar", with "last.pth.tar" and "model_best.pth.tar". Each file has the score that it was kept for.
class Timm final : public Trainer {
 public:
  std::string_view name() const override { return "timm"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    if (!folder.series.contains("checkpoint-#.pth.tar") || !folder.has("last.pth.tar")) return std::nullopt;
    return Reason{Evidence::kGuessed, "it has last.pth.tar beside checkpoint-N.pth.tar"};
  }

  Ownership owns(const std::string& series) const override {
    // "recovery-3-500.pth.tar" is a save within an epoch, which timm itself replaces.
    return series == "checkpoint-#.pth.tar" ? Ownership::kOwn : Ownership::kForeign;
  }

  void read_save(const Checkpoint& checkpoint, Entry& entry, Listing& listing) const override {
    if (checkpoint.tree["arch"].is_null()) return Trainer::read_save(checkpoint, entry, listing);
    entry.logged_epoch = stored_count(checkpoint, "epoch");
    const std::string metric = checkpoint.tree["args"]["eval_metric"].str_or("");
    const auto score = stored_number(checkpoint, checkpoint.tree["metric"]);
    if (metric.empty() || !score) return;
    // As summary.csv calls it.
    listing.metric = "eval_" + metric;
    entry.metrics[listing.metric] = *score;
  }
};

}  // namespace

const Trainer& timm_trainer() {
  static const Timm kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
