#include <cmath>

#include "conventions/metrics.h"
#include "conventions/save_names.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/aliases.h"
#include "trainers/check.h"
#include "trainers/logs/log.h"
#include "trainers/stored_values.h"
#include "trainers/trainer.h"

namespace tensorkeep {
namespace {

std::string results_path_of(const std::string& weights_folder) {
  const std::string name = base_name(weights_folder);
  if (name == "." || name == "..") return join_path(weights_folder, "../results.csv");
  return join_path(folder_of(weights_folder), "results.csv");
}

Metrics scores_stored_in(const Checkpoint& checkpoint) {
  Metrics scores;
  for (const auto& [name, value] : entries_if_map(checkpoint.tree["train_metrics"])) {
    if (const auto score = stored_number(checkpoint, value)) scores[name.str_or("")] = *score;
  }
  return scores;
}

/// The table has five or six digits.
bool row_has_scores(const LogRecord& row, const Metrics& scores) {
  bool any_compared = false;
  for (const auto& [name, score] : scores) {
    const auto logged = row.metrics.find(name);
    if (logged == row.metrics.end()) continue;
    if (std::fabs(logged->second - score) > 6e-4 * std::max(1.0, std::fabs(score))) return false;
    any_compared = true;
  }
  return any_compared;
}

/// The epoch, from 0, of the last row of results.csv that has the file's scores.
std::optional<std::int64_t> epoch_by_scores(FileSystem& fs, const Checkpoint& checkpoint, const std::string& results) {
  // Newer versions store the table so far.
  if (const Value& epochs = checkpoint.tree["train_results"]["epoch"];
      epochs.is_sequence() && !epochs.items().empty()) {
    const auto last = stored_number(checkpoint, epochs.items().back());
    if (last && *last >= 1 && *last < 1e9 && !checkpoint.path.ends_with("best.pt"))
      return static_cast<std::int64_t>(*last) - 1;
  }
  const Metrics scores = scores_stored_in(checkpoint);
  std::optional<std::int64_t> epoch;
  try {
    for (const LogRecord& row : read_log(fs, results).records) {
      if (row.epoch > 0 && row_has_scores(row, scores)) epoch = *row.epoch - 1;
    }
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is reported when scores are read from the logs.
  }
  return epoch;
}

/// "weights/best.pt" and "last.pt", and with save_period "epoch0.pt", beside "results.csv". Each file has its scores.
class Ultralytics final : public Trainer {
 public:
  std::string_view name() const override { return "Ultralytics"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const bool has_saves = folder.infos.contains("last.pt") || folder.infos.contains("best.pt");
    if (!has_saves || !folder.fs.is_file(results_path_of(folder.path))) return std::nullopt;
    return Reason{Evidence::kGuessed, "it has best.pt or last.pt, and results.csv in the folder above"};
  }

  /// When a training ends, its best and last files lose their epoch. Their scores still show which it was.
  void list(const RunFolder& folder, Listing& listing) const override {
    Trainer::list(folder, listing);
    std::vector<Entry> placed;
    for (const std::string& name : folder.aliases) {
      const Entry* listed = listing.find(name);
      if (listed && listed->counts != Counts::kPlace) continue;
      Entry alias{.name = name, .path = join_path(folder.path, name), .time = folder.infos.at(name).modified};
      const auto checkpoint = open_entry(folder.fs, alias);
      if (checkpoint && stored_count(*checkpoint, "epoch")) continue;
      alias.epoch = checkpoint ? epoch_by_scores(folder.fs, *checkpoint, results_path_of(folder.path)) : std::nullopt;
      // Epochs and places cannot be mixed in one order.
      if (!alias.epoch && listed) return;
      if (!alias.epoch) continue;
      alias.step = *alias.epoch;
      alias.counts = Counts::kEpochs;
      alias.spared = "the trainer's own best or last";
      placed.push_back(std::move(alias));
    }
    for (Entry& alias : placed) {
      std::erase_if(listing.entries, [&](const Entry& entry) { return entry.name == alias.name; });
      std::erase_if(listing.notes, [&](const std::string& note) { return note.starts_with(alias.name); });
      if (is_best_alias(alias.name)) listing.best_copy = alias.name;
      insert_alias(std::move(alias), listing);
    }
  }

  void read_save(const Checkpoint& checkpoint, Entry& entry, Listing& listing) const override {
    const Metrics scores = scores_stored_in(checkpoint);
    if (scores.empty()) return Trainer::read_save(checkpoint, entry, listing);
    // The files count epochs from 0. Where they have scores, results.csv counts from 1; in YOLOv5 it does not.
    if (entry.counts == Counts::kEpochs) entry.logged_epoch = entry.step + 1;
    entry.metrics.insert(scores.begin(), scores.end());
    // What it chooses by, for files of versions that do not store their fitness.
    for (const char* metric : {"fitness", "metrics/mAP50-95(B)", "metrics/accuracy_top1"}) {
      if (!scores.contains(metric)) continue;
      listing.metric = metric;
      listing.mode = Mode::kMax;
      break;
    }
  }
};

}  // namespace

const Trainer& ultralytics_trainer() {
  static const Ultralytics kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
