#include <numeric>

#include "core/numbers.h"
#include "formats/format.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

const char* const kMeanReward = "eval/mean_reward";

std::vector<double> numbers_of(const Tensor& tensor) {
  if (!can_widen(tensor.dtype)) fail("{} holds no numbers", quote(tensor.name));
  std::vector<double> numbers(tensor.count());
  widen(tensor.dtype, bytes_of(read_all(*tensor.source)).data(), numbers.size(), numbers.data());
  return numbers;
}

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

  /// EvalCallback keeps each episode's reward, a row for each evaluation.
  void read_records(FileSystem& fs, Listing& listing) const override {
    Trainer::read_records(fs, listing);
    const std::string path = join_path(listing.folder, "evaluations.npz");
    if (!fs.is_file(path)) return;
    try {
      const Checkpoint evaluations = read_file(fs, path);
      const std::vector<double> steps = numbers_of(evaluations.at("timesteps"));
      const std::vector<double> rewards = numbers_of(evaluations.at("results"));
      if (steps.empty() || rewards.size() < steps.size()) return;
      const std::size_t episodes = rewards.size() / steps.size();
      for (Entry& entry : listing.entries) {
        const auto row =
            static_cast<std::size_t>(std::ranges::find(steps, static_cast<double>(entry.step)) - steps.begin());
        if (row == steps.size() || entry.counts != Counts::kSteps) continue;
        const auto own = std::span(rewards).subspan(row * episodes, episodes);
        entry.metrics[kMeanReward] = std::reduce(own.begin(), own.end()) / static_cast<double>(episodes);
        listing.metric = kMeanReward;
        listing.mode = Mode::kMax;
      }
    } catch (const IoError&) {
      throw;
    } catch (const Error& error) {
      listing.unreadable_logs.emplace_back(error.what());
    }
  }
};

}  // namespace

const Trainer& stable_baselines_trainer() {
  static const StableBaselines kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
