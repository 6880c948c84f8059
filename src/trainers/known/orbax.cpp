#include "containers/json.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/stored_values.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// A folder for each step, which is renamed into place once it is whole. Its scores are JSON.
class Orbax final : public Trainer {
 public:
  std::string_view name() const override { return "Orbax"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const bool found = std::ranges::any_of(
        folder.series, [&](const auto& one) { return folder.any_save_has(one.first, "_CHECKPOINT_METADATA"); });
    return found ? std::optional(Reason{Evidence::kStated, "its saves hold _CHECKPOINT_METADATA"}) : std::nullopt;
  }

  void describe(const RunFolder& /*folder*/, std::vector<Entry>& entries) const override {
    for (Entry& entry : entries) {
      entry.marker = "_CHECKPOINT_METADATA";
      if (entry.counts == Counts::kUnknown) entry.counts = Counts::kSteps;
    }
  }

  void read_records(FileSystem& fs, Listing& listing) const override {
    for (Entry& entry : listing.entries) {
      const std::string path = join_path(entry.path, "metrics/metrics");
      if (!fs.is_file(path)) continue;
      try {
        for (const auto& [name, score] : entries_if_map(parse_json(fs.read(path)))) {
          if (score.is_number()) entry.metrics[name.str()] = score.number();
        }
      } catch (const DamagedError& error) {
        listing.unreadable_logs.push_back(text("{}: {}", path, error.what()));
      }
    }
  }
};

}  // namespace

const Trainer& orbax_trainer() {
  static const Orbax kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
