#include "io/paths.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// Folders of any name from save_state(). Diffusers' scripts use it.
class Accelerate final : public Trainer {
 public:
  std::string_view name() const override { return "Accelerate"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const bool found = std::ranges::any_of(
        folder.series, [&](const auto& one) { return folder.any_save_has(one.first, "random_states_0.pkl"); });
    if (!found) return std::nullopt;
    // The names are the user's, so they do not say what their numbers count.
    return Reason{Evidence::kChecked, "its saves hold random_states_0.pkl"};
  }

  void list(const RunFolder& folder, Listing& listing) const override {
    Trainer::list(folder, listing);
    if (listing.entries.empty() || listing.entries.back().counts != Counts::kSaves) return;
    // Its own names start at 0. Those that start at 1 are more likely the user's than what is left after one removal.
    if (listing.entries.front().step != 1) listing.training.first_number = 0;
  }

  /// With automatic naming, "checkpoints/checkpoint_3" is the fourth save.
  void describe(const RunFolder& folder, std::vector<Entry>& entries) const override {
    if (base_name(folder.path) != "checkpoints" || !folder.series.contains("checkpoint_#")) return;
    // Users give those names to steps too, which are mostly round numbers.
    const auto is_round = [](const Entry& entry) { return entry.step % 5 == 0; };
    const auto are_neighbours = [](const Entry& first, const Entry& second) { return second.step == first.step + 1; };
    const bool has_neighbours = std::ranges::adjacent_find(entries, are_neighbours) != entries.end();
    if (entries.empty() || (!has_neighbours && (std::ranges::all_of(entries, is_round) || entries.back().step > 100)))
      return;
    for (Entry& entry : entries) entry.counts = Counts::kSaves;
  }
};

}  // namespace

const Trainer& accelerate_trainer() {
  static const Accelerate kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
