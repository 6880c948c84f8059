#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// CheckpointCallback's "rl_model_500_steps.zip". The replay buffer and the normaliser's statistics lie beside it.
class StableBaselines final : public Trainer {
 public:
  std::string_view name() const override { return "Stable-Baselines3"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const bool found =
        std::ranges::any_of(folder.series, [&](const auto& one) { return owns(one.first) == Ownership::kOwn; });
    return found ? std::optional(Reason{Evidence::kStated, "its saves are named NAME_N_steps.zip"}) : std::nullopt;
  }

  Ownership owns(const std::string& series) const override {
    return series.ends_with("_#_steps.zip") ? Ownership::kOwn : Ownership::kForeign;
  }

  void describe(const RunFolder& folder, std::vector<Entry>& entries) const override {
    for (Entry& entry : entries) {
      const std::string ending = text("{}_steps.zip", entry.step);
      if (!entry.name.ends_with(ending)) continue;
      entry.counts = Counts::kSteps;
      for (const char* kind : {"replay_buffer", "vecnormalize"}) {
        const std::string name = text("{}{}_{}_steps.pkl", without_suffix(entry.name, ending), kind, entry.step);
        if (folder.has(name)) entry.companions.push_back(name);
      }
    }
  }
};

}  // namespace

const Trainer& stable_baselines_trainer() {
  static const StableBaselines kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
