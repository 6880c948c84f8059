#include "conventions/metrics.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/facts/ranking.h"
#include "trainers/check.h"
#include "trainers/stored_values.h"
#include "trainers/trainer.h"
#include "trainers/trainings.h"

namespace tensorkeep {
namespace {

/// The state of a ModelCheckpoint that watches a metric.
struct CheckpointCallback {
  std::string key;
  std::string folder;
  std::string monitor;
  std::optional<Mode> mode;
  std::string best_path;
  std::map<std::string, std::optional<double>> scores;

  bool lists(const Entry& entry) const {
    return std::ranges::any_of(scores, [&](const auto& scored) { return path_names(scored.first, entry.name); });
  }
  /// Whether the list would have had room for one of `other`'s files: then it did not push that one out.
  bool would_keep(const CheckpointCallback& other, const Entry& entry) const {
    for (const auto& [path, theirs] : other.scores) {
      if (!mode || !theirs || !path_names(path, entry.name)) continue;
      const Ranking ranking{monitor, *mode};
      for (const auto& ours : scores) {
        if (ours.second && ranking.better(*theirs, *ours.second)) return true;
      }
    }
    return false;
  }
  /// A callback forgets its list when it is resumed with another folder.
  bool is_same_as(const CheckpointCallback& other) const { return key == other.key && folder == other.folder; }
};

std::vector<CheckpointCallback> callbacks_in(const Checkpoint& checkpoint) {
  std::vector<CheckpointCallback> callbacks;
  for (const auto& [key, state] : entries_if_map(checkpoint.tree["callbacks"])) {
    CheckpointCallback callback{.key = key.str_or(""),
                                .folder = state["dirpath"].str_or(""),
                                .monitor = state["monitor"].str_or(""),
                                .best_path = state["best_model_path"].str_or("")};
    if (callback.monitor.empty() || !state["best_k_models"].has_node()) continue;
    if (contains(callback.key, "'mode': 'min'")) callback.mode = Mode::kMin;
    if (contains(callback.key, "'mode': 'max'")) callback.mode = Mode::kMax;
    for (const auto& [path, score] : state["best_k_models"].entries())
      callback.scores[path.str_or("")] = stored_number(checkpoint, score);
    callbacks.push_back(std::move(callback));
  }
  return callbacks;
}

std::vector<CheckpointCallback> callbacks_of(FileSystem& fs, Entry& entry) {
  const auto checkpoint = open_entry(fs, entry);
  return checkpoint ? callbacks_in(*checkpoint) : std::vector<CheckpointCallback>();
}

/// Lightning logs by the number of batches that stepped an optimizer, where global_step counts each optimizer's steps.
/// It logs a batch's scores before it counts the batch, and has counted it by the end of the epoch.
std::optional<std::int64_t> step_in_logs(const Checkpoint& checkpoint, const Entry& entry) {
  const Value& fit_loop = checkpoint.tree["loops"]["fit_loop"];
  const Value& batches = fit_loop["epoch_loop.state_dict"]["_batches_that_stepped"];
  if (!batches.is(Value::Kind::kInt) || batches.integer() < 0)
    return entry.counts == Counts::kSteps && entry.step > 0 ? std::optional(entry.step - 1) : std::nullopt;
  const Value& epochs = fit_loop["epoch_progress"]["current"];
  const bool epoch_has_ended = epochs["processed"] == epochs["ready"];
  return epoch_has_ended ? batches.integer() - 1 : batches.integer();
}

/// "epoch=3-step=400.ckpt". Each file holds the state of every ModelCheckpoint: its metric, and its files' scores.
class Lightning final : public Trainer {
 public:
  std::string_view name() const override { return "Lightning"; }

  std::optional<Reason> recognise(const RunFolder& folder) const override {
    const std::string save = folder.find_save([](const std::string& name) {
      return name.ends_with(".ckpt") && (contains(name, "=") || name == "last.ckpt" || name == "best-v1.ckpt");
    });
    if (!save.empty()) return Reason{Evidence::kGuessed, text("it names its saves like {}", quote(save))};
    // With a template of the user's own, only the content tells.
    for (const auto& [series, names] : folder.series) {
      if (!series.ends_with(".ckpt") || names.size() < 2) continue;
      Entry entry{.path = join_path(folder.path, names.front().name)};
      const auto checkpoint = open_entry(folder.fs, entry);
      if (checkpoint && !checkpoint->tree["pytorch-lightning_version"].is_null())
        return Reason{Evidence::kChecked, text("{} has Lightning's version in it", quote(names.front().name))};
    }
    return std::nullopt;
  }

  Ownership owns(const std::string& series) const override {
    if (!series.ends_with(".ckpt")) return Ownership::kForeign;
    return contains(series, "=#") ? Ownership::kOwn : Ownership::kPossible;
  }

  bool files_record_steps() const override { return true; }
  bool stored_scores_may_be_stale() const override { return true; }

  /// A callback with a metric lists its best files. One that it wrote, that is good enough for its latest list and yet
  /// not in it, is from another training.
  bool separate_trainings(FileSystem& fs, Listing& listing) const override {
    std::vector<Entry*> by_time;
    for (Entry& entry : listing.entries) {
      if (entry.usable()) by_time.push_back(&entry);
    }
    std::ranges::stable_sort(by_time, {}, &Entry::time);
    if (by_time.size() < 2) return false;
    const std::vector<CheckpointCallback> current = callbacks_of(fs, *by_time.back());
    if (current.empty()) return false;
    const auto is_listed_by = [](const std::vector<CheckpointCallback>& callbacks, const Entry& entry) {
      return std::ranges::any_of(callbacks, [&](const CheckpointCallback& one) { return one.lists(entry); });
    };
    const Entry& newest = *by_time.back();
    std::vector<Entry*> leftovers;
    bool all_are_known = true;
    for (Entry* entry : std::span(by_time).first(by_time.size() - 1)) {
      if (is_listed_by(current, *entry)) continue;
      std::vector<CheckpointCallback> theirs = callbacks_of(fs, *entry);
      // In a copied folder the times are no guide, and the newest file may be this one.
      if (is_listed_by(theirs, newest) && entry->step > newest.step) return false;
      const bool is_of_other_training = std::ranges::any_of(theirs, [&](const CheckpointCallback& their_callback) {
        return std::ranges::any_of(current, [&](const CheckpointCallback& ours) {
          return ours.is_same_as(their_callback) && ours.would_keep(their_callback, *entry);
        });
      });
      if (is_of_other_training) {
        leftovers.push_back(entry);
      } else {
        all_are_known = false;
      }
    }
    mark_leftovers(leftovers, text("from an earlier training than {}", newest.name), listing);
    return all_are_known;
  }

  void read_save(const Checkpoint& checkpoint, Entry& entry, Listing& listing) const override {
    entry.logged_step = step_in_logs(checkpoint, entry);
    entry.logged_epoch = entry.epoch;
    std::vector<CheckpointCallback> callbacks = callbacks_in(checkpoint);
    if (entry.usable() && !callbacks.empty()) spare_best_files(callbacks, listing);
    // monitor="step" is the way to keep the last few.
    std::erase_if(callbacks, [](const CheckpointCallback& one) { return !measures_quality(one.monitor); });
    for (const CheckpointCallback& callback : callbacks) {
      // Only this one's own name is trusted: a name may have been used again since.
      for (const auto& [path, score] : callback.scores) {
        if (score && path_names(path, entry.name)) entry.metrics[callback.monitor] = *score;
      }
    }
    if (callbacks.empty()) return;
    // The number in "model-03-0.25.ckpt" or "epoch=3-val/loss=0.25.ckpt" now has its whole name.
    if (callbacks.size() == 1 && entry.metrics.contains(callbacks[0].monitor)) {
      entry.metrics.erase(std::string(kUnnamedMetric));
      if (contains(callbacks[0].monitor, "/")) entry.metrics.erase(base_name(callbacks[0].monitor));
    }
    if (!entry.usable()) return;
    listing.metric = callbacks.size() == 1 ? callbacks[0].monitor : "";
    listing.mode = callbacks.size() == 1 ? callbacks[0].mode : std::nullopt;
  }

 private:
  /// Saves are read from oldest to newest, so the newest one's word stands.
  static void spare_best_files(const std::vector<CheckpointCallback>& callbacks, Listing& listing) {
    constexpr std::string_view kReason = "Lightning's best";
    for (Entry& entry : listing.entries) {
      if (entry.spared == kReason) entry.spared.clear();
      const auto is_best = [&](const CheckpointCallback& one) { return path_names(one.best_path, entry.name); };
      if (entry.spared.empty() && std::ranges::any_of(callbacks, is_best)) entry.spared = kReason;
    }
  }
};

}  // namespace

const Trainer& lightning_trainer() {
  static const Lightning kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
