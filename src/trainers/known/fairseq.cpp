#include "tensorkeep/core/text.h"
#include "trainers/stored_values.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "checkpoint3.pt" for each epoch, "checkpoint_3_900.pt" within one, "checkpoint_last.pt" and "checkpoint_best.pt".
class Fairseq final : public Trainer {
 public:
  std::string_view name() const override { return "fairseq"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    if (folder.infos.contains("checkpoint_last.pt")) return Reason{Evidence::kGuessed, "it has checkpoint_last.pt"};
    if (folder.series.contains("checkpoint#.pt") && folder.series.contains("checkpoint_#_#.pt"))
      return Reason{Evidence::kGuessed, "it has both checkpointN.pt and checkpoint_E_N.pt"};
    return std::nullopt;
  }

  Ownership owns(const std::string& series) const override {
    return series == "checkpoint#.pt" || series == "checkpoint_#_#.pt" ? Ownership::kOwn : Ownership::kPossible;
  }

  bool files_record_steps() const override { return true; }

  void describe(const RunFolder& /*folder*/, std::vector<Entry>& entries) const override {
    for (Entry& entry : entries) {
      if (entry.counts != Counts::kSteps && !contains(entry.name, "_")) entry.epoch = entry.step;
    }
  }

  void read_save(const Checkpoint& checkpoint, Entry& entry, Listing& listing) const override {
    const Value& tree = checkpoint.tree;
    if (tree["optimizer_history"].is_null()) return Trainer::read_save(checkpoint, entry, listing);
    entry.logged_epoch = entry.epoch;
    // Whatever chooses the best is stored as "val_loss".
    const auto score = stored_number(checkpoint, tree["extra_state"]["val_loss"]);
    if (!score) return;
    const Value& settings = tree["cfg"]["checkpoint"].is_null() ? tree["args"] : tree["cfg"]["checkpoint"];
    listing.metric = "val_" + settings["best_checkpoint_metric"].str_or("loss");
    if (const Value& maximise = settings["maximize_best_checkpoint_metric"]; maximise.is(Value::Kind::kBool))
      listing.mode = maximise.truthy() ? Mode::kMax : Mode::kMin;
    entry.metrics[listing.metric] = *score;
  }
};

}  // namespace

const Trainer& fairseq_trainer() {
  static const Fairseq kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
