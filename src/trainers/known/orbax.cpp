#include "containers/json.h"
#include "core/tree.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// A folder for each step, which is renamed into place once it is whole. Its scores are JSON.
class Orbax final : public Trainer {
 public:
  std::string_view name() const override { return "Orbax"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    // Its first versions wrote no marker.
    for (const std::string_view file : {kStepMarker, kScoresFile, std::string_view("default/_METADATA")}) {
      if (any_has(folder, file)) return Reason{Evidence::kStated, text("its saves hold {}", file)};
    }
    return std::nullopt;
  }

  void describe(const RunFolder& folder, std::vector<Entry>& entries) const override {
    const bool has_markers = any_has(folder, kStepMarker);
    for (Entry& entry : entries) {
      if (has_markers) entry.marker = kStepMarker;
      if (entry.counts == Counts::kUnknown) entry.counts = Counts::kSteps;
    }
  }

  void read_records(FileSystem& fs, Listing& listing) const override {
    for (Entry& entry : listing.entries) {
      const std::string path = join_path(entry.path, kScoresFile);
      if (!fs.is_file(path)) continue;
      try {
        visit(parse_json(fs.read(path)), [&](const Value& score, const std::string& name) {
          if (score.is_number()) entry.metrics[name.empty() ? "metric" : name] = score.number();
          return true;
        });
      } catch (const DamagedError& error) {
        listing.unreadable_logs.push_back(text("{}: {}", path, error.what()));
      }
    }
  }

 private:
  static constexpr std::string_view kStepMarker = "_CHECKPOINT_METADATA";
  static constexpr std::string_view kScoresFile = "metrics/metrics";

  static bool any_has(const RunFolder& folder, std::string_view file) {
    return std::ranges::any_of(folder.series, [&](const auto& one) { return folder.any_save_has(one.first, file); });
  }
};

}  // namespace

const Trainer& orbax_trainer() {
  static const Orbax kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
