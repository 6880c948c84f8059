#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/log.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "CKPT+2024-01-31+10-00-00+00/", with a file for each thing that it restores, and its scores in "CKPT.yaml".
class SpeechBrain final : public Trainer {
 public:
  std::string_view name() const override { return "SpeechBrain"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const bool found = std::ranges::any_of(folder.series, [&](const auto& one) {
      return one.first.starts_with("CKPT+") && folder.any_save_has(one.first, "CKPT.yaml");
    });
    return found ? std::optional(Reason{Evidence::kStated, "its saves hold CKPT.yaml"}) : std::nullopt;
  }

  void describe(const RunFolder& /*folder*/, std::vector<Entry>& entries) const override {
    // Its names are dates.
    std::int64_t place = 0;
    for (Entry& entry : entries) {
      entry.counts = Counts::kPlace;
      entry.epoch.reset();
      entry.step = ++place;
    }
  }

  /// It always resumes from what it finds, and the names say when each was written.
  bool separate_trainings(FileSystem& /*fs*/, Listing& /*listing*/) const override { return true; }

  bool records_every_score() const override { return true; }

  void read_records(FileSystem& fs, Listing& listing) const override {
    for (Entry& entry : listing.entries) {
      const std::string meta = fs.read_if_present(join_path(entry.path, "CKPT.yaml")).value_or("");
      LogRecord record;
      for (const std::string_view line : split(meta, '\n')) read_pairs(line, record);
      record.metrics.erase("unixtime");
      entry.metrics = std::move(record.metrics);
    }
  }
};

}  // namespace

const Trainer& speechbrain_trainer() {
  static const SpeechBrain kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
