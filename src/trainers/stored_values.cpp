#include "trainers/stored_values.h"

#include <array>
#include <cmath>
#include <set>

#include "conventions/save_names.h"
#include "core/numbers.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// These are the same in all saves of one training.
constexpr std::array<std::string_view, 2> kKeysOfTraining = {"fold", "seed"};
/// Numbers below this may count folds or members of an ensemble.
constexpr std::int64_t kFewSaves = 100;

}  // namespace

std::optional<double> stored_number(const Checkpoint& checkpoint, const Value& value) {
  if (value.plain().is_number()) return value.plain().number();
  const Tensor* tensor = value.is(Value::Kind::kTensor) ? checkpoint.find(value.str()) : nullptr;
  if (!tensor || tensor->count() != 1 || !can_widen(tensor->dtype)) return std::nullopt;
  double number = 0;
  try {
    widen(tensor->dtype, bytes_of(read_all(*tensor->source)).data(), 1, &number);
  } catch (const DamagedError&) {
    // `verify` and `prune` find that out when they read the file.
    return std::nullopt;
  }
  return number;
}

std::vector<Value::Entry> entries_if_map(const Value& value) {
  return value.has_node() ? value.entries() : std::vector<Value::Entry>();
}

std::string file_name_of(std::string_view path) { return std::string(path.substr(path.find_last_of("/\\") + 1)); }

bool path_names(std::string_view path, std::string_view name) {
  return ("/" + replace_all(path, "\\", "/")).ends_with(text("/{}", name));
}

std::span<const StoredCounter> stored_counters() {
  static constexpr std::array<StoredCounter, 6> kCounters = {{
      {"global_step", Counts::kSteps},  // Lightning, and most loops
      {"step", Counts::kSteps},         // Flax's TrainState
      {"iteration", Counts::kSteps},    // detectron2, Megatron
      {"iter", Counts::kSteps},         // mmengine, under "meta"
      {"iter_num", Counts::kSteps},     // nanoGPT
      {"epoch", Counts::kEpochs},
  }};
  return kCounters;
}

std::optional<std::int64_t> stored_count(const Checkpoint& checkpoint, std::string_view key) {
  constexpr double kLargestCount = 0x1p53;
  for (const Value& holder : {checkpoint.tree, checkpoint.tree["meta"]}) {
    const auto count = stored_number(checkpoint, holder[key]);
    // Ultralytics sets the epoch to -1 when the training ends.
    if (count && *count >= 0 && *count < kLargestCount &&
        *count == static_cast<double>(static_cast<std::int64_t>(*count)))
      return static_cast<std::int64_t>(*count);
  }
  return std::nullopt;
}

std::optional<StoredCounter> counter_near(const Checkpoint& checkpoint, std::int64_t number) {
  for (StoredCounter counter : stored_counters()) {
    const auto count = stored_count(checkpoint, counter.key);
    if (!count || *count < number - 1 || *count > number + 1) continue;
    counter.value = *count;
    return counter;
  }
  return std::nullopt;
}

void StoredCounts::add(const Checkpoint& checkpoint, const Entry& entry) {
  if (entry.counts == Counts::kPlace || !entry.usable()) return;
  std::map<std::string_view, std::int64_t>& counts = by_name_[entry.name];
  for (const StoredCounter& counter : stored_counters()) {
    if (const auto count = stored_count(checkpoint, counter.key)) counts[counter.key] = *count;
  }
  for (const std::string_view key : kKeysOfTraining) {
    if (const auto number = stored_count(checkpoint, key)) counts[key] = *number;
  }
}

bool StoredCounts::follows_numbers(std::string_view key, const std::vector<Entry*>& entries) const {
  std::set<std::int64_t> offsets;
  for (const Entry* entry : entries) {
    const auto& counts = by_name_.at(entry->name);
    if (!counts.contains(key)) return false;
    offsets.insert(entry->step - counts.at(key));
  }
  return offsets.size() == 1 && std::abs(*offsets.begin()) <= 1;
}

bool StoredCounts::rises(std::string_view key, const std::vector<Entry*>& entries) const {
  const Entry* previous = nullptr;
  for (const Entry* entry : entries) {
    if (!by_name_.at(entry->name).contains(key)) return false;
    if (previous && previous->step < entry->step &&
        by_name_.at(previous->name).at(key) >= by_name_.at(entry->name).at(key))
      return false;
    previous = entry;
  }
  return true;
}

void StoredCounts::explain_numbers(Listing& listing) const {
  std::vector<Entry*> entries;
  for (Entry& entry : listing.entries) {
    if (by_name_.contains(entry.name)) entries.push_back(&entry);
  }
  if (entries.empty()) return;
  std::optional<Reason>& why = listing.training.numbers_count_time;
  for (const StoredCounter& counter : stored_counters()) {
    if (!follows_numbers(counter.key, entries)) continue;
    if (entries.size() > 1 && (!why || why->evidence == Evidence::kGuessed))
      why = {Evidence::kChecked, text("the files store them as {}", quote(counter.key))};
    for (Entry* entry : entries) {
      if (entry->counts != Counts::kUnknown) continue;
      entry->counts = counter.counts;
      if (counter.counts == Counts::kEpochs) entry->epoch = entry->step;
    }
    return;
  }
  // The numbers count something else, such as saves, and each file says at which step that was.
  for (const StoredCounter& counter : stored_counters()) {
    if (counter.counts != Counts::kSteps || !rises(counter.key, entries)) continue;
    for (Entry* entry : entries) {
      if (entry->counts == Counts::kUnknown && !entry->logged_step)
        entry->logged_step = by_name_.at(entry->name).at(counter.key);
    }
    return;
  }
}

void StoredCounts::look_for_other_trainings(Listing& listing) const {
  std::string& doubt = listing.training.doubt;
  const Entry* previous = nullptr;
  bool any_stores_counter = false;
  bool any_counter_rises = false;
  for (const Entry& entry : listing.entries) {
    if (!by_name_.contains(entry.name) || is_alias(entry.name)) continue;
    for (const auto& [key, value] : by_name_.at(entry.name)) {
      if (!previous || previous->step == entry.step || !by_name_.at(previous->name).contains(key)) continue;
      const std::int64_t before = by_name_.at(previous->name).at(key);
      const bool is_counter = std::ranges::count(kKeysOfTraining, key) == 0;
      if (is_counter) any_stores_counter = true;
      if (is_counter && value > before) any_counter_rises = true;
      // A "step" within the epoch goes back as well.
      const bool may_go_back = key != "epoch" && key != "global_step";
      if (is_counter ? value < before && !may_go_back : value != before)
        doubt = text("{} stores the {} {}, and {} stores {}", previous->name, key, before, entry.name, value);
    }
    previous = &entry;
  }
  // Steps within one epoch need not be stored.
  if (any_stores_counter && !any_counter_rises && previous->counts != Counts::kSteps && previous->step < kFewSaves)
    doubt = "the step or epoch that its files store does not rise with their numbers";
}

}  // namespace tensorkeep
