#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "checkpoint_30": a file of msgpack, with no extension.
class Flax final : public Trainer {
 public:
  std::string_view name() const override { return "Flax"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const auto series = folder.series.find("checkpoint_#");
    if (series == folder.series.end() || folder.infos.at(series->second[0].name).is_directory) return std::nullopt;
    return Reason{Evidence::kGuessed, "it has files named checkpoint_N, with no extension"};
  }
};

}  // namespace

const Trainer& flax_trainer() {
  static const Flax kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
