#include "tensorkeep/core/text.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// Names from ModelCheckpoint's template, such as "model-03-0.25.keras". The files record neither epoch nor score.
class Keras final : public Trainer {
 public:
  std::string_view name() const override { return "Keras"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const auto is_keras = [](const auto& one) {
      const std::string& series = one.first;
      return series.ends_with(".keras") || series.ends_with(".h5") || series.ends_with(".hdf5") ||
             series.ends_with(".weights.json");
    };
    if (folder.series.empty() || !std::ranges::all_of(folder.series, is_keras)) return std::nullopt;
    return Reason{Evidence::kGuessed, text("it names its saves like {}", quote(folder.series.begin()->second[0].name))};
  }

  void read_records(FileSystem& /*fs*/, Listing& /*listing*/) const override {}
};

}  // namespace

const Trainer& keras_trainer() {
  static const Keras kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
