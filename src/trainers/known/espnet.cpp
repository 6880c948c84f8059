#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"
#include "trainers/stored_values.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

/// "3epoch.pth", which is the weights alone. "checkpoint.pth" has the training state, with every epoch's scores.
class Espnet final : public Trainer {
 public:
  std::string_view name() const override { return "ESPnet"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    if (!folder.series.contains("#epoch.pth")) return std::nullopt;
    return Reason{Evidence::kGuessed, "it names its saves like 1epoch.pth"};
  }

  Ownership owns(const std::string& series) const override {
    return series == "#epoch.pth" ? Ownership::kOwn : Ownership::kPossible;
  }

  bool is_training_state(const std::string& name) const override { return name == "checkpoint.pth"; }

  void read_records(FileSystem& fs, Listing& listing) const override {
    Entry resume{.path = join_path(listing.folder, "checkpoint.pth")};
    const auto checkpoint = open_entry(fs, resume);
    if (!checkpoint) {
      if (fs.exists(resume.path)) listing.unreadable_logs.push_back(first_line_of(resume.problem));
      return;
    }
    for (const auto& [epoch, phases] : entries_if_map(checkpoint->tree["reporter"]["stats"])) {
      Entry* entry = epoch.is(Value::Kind::kInt) ? listing.find(text("{}epoch.pth", epoch.integer())) : nullptr;
      if (entry) add_phases(*checkpoint, phases, *entry);
    }
    // A link such as "valid.acc.best.pth" names what it chooses by.
    std::vector<std::string> criteria;
    for (const std::string& name : fs.list(listing.folder)) {
      if (name.ends_with(".best.pth")) criteria.push_back(without_suffix(name, ".best.pth"));
    }
    if (criteria.size() == 1 && contains(criteria[0], ".")) listing.metric = criteria[0];
  }

 private:
  static void add_phases(const Checkpoint& checkpoint, const Value& phases, Entry& entry) {
    entry.logged_epoch = entry.step;
    for (const auto& [phase, stats] : entries_if_map(phases)) {
      for (const auto& [name, value] : entries_if_map(stats)) {
        if (const auto score = stored_number(checkpoint, value))
          entry.metrics[text("{}.{}", phase.str_or(""), name.str_or(""))] = *score;
      }
    }
  }
};

}  // namespace

const Trainer& espnet_trainer() {
  static const Espnet kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
