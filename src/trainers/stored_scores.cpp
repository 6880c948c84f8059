#include "trainers/stored_scores.h"

#include <algorithm>
#include <cmath>

#include "conventions/metrics.h"
#include "tensorkeep/core/text.h"
#include "trainers/stored_values.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kBestPrefix = "best_";

void take_scores_under(const std::string& prefix, const Checkpoint& checkpoint, const Value& map, Entry& entry) {
  for (const auto& [key, value] : entries_if_map(map)) {
    // "head.loss" is a weight.
    if (contains(key.str_or(""), ".")) continue;
    const bool is_history = value.is(Value::Kind::kList) && !value.items().empty();
    if (!is_history && !value.plain().is_number() && !value.is(Value::Kind::kTensor)) continue;
    const std::string name = prefix + key.str_or("");
    // A list of training losses may have one for each batch.
    if (!names_own_score(name) || (is_history && !is_held_out(name))) continue;
    if (const auto score = stored_number(checkpoint, is_history ? value.items().back() : value))
      entry.metrics[name] = *score;
  }
}

void take_maps_under(const std::string& prefix, int levels, const Checkpoint& checkpoint, const Value& map,
                     Entry& entry) {
  for (const auto& [key, value] : entries_if_map(map)) {
    if (!value.is(Value::Kind::kMap) || !names_group_of_scores(key.str_or(""))) continue;
    const bool names_split = is_held_out(key.str()) || contains(key.str(), "train");
    const std::string inner_prefix = names_split ? text("{}{}/", prefix, key.str()) : prefix;
    take_scores_under(inner_prefix, checkpoint, value, entry);
    if (levels > 1) take_maps_under(inner_prefix, levels - 1, checkpoint, value, entry);
  }
}

}  // namespace

void take_stored_scores(const Checkpoint& checkpoint, const Value& map, Entry& entry) {
  take_scores_under("", checkpoint, map, entry);
}

void take_nested_scores(const Checkpoint& checkpoint, const Value& map, Entry& entry) {
  take_maps_under("", 2, checkpoint, map, entry);
}

void RunningBests::add(const Checkpoint& checkpoint, Entry& entry) {
  if (!entry.usable()) return;
  for (const auto& [key, stored] : entries_if_map(checkpoint.tree)) {
    const std::string name = key.str_or("");
    if (!name.starts_with(kBestPrefix) || !mode_from_name(name) || contains(name, "train")) continue;
    const auto value = stored_number(checkpoint, stored);
    if (value && !std::isnan(*value)) by_name_[name].push_back({*value, &entry});
  }
}

void RunningBests::apply(Listing& listing) const {
  for (const auto& [name, values] : by_name_) apply(name, values, listing);
}

void RunningBests::apply(const std::string& name, const std::vector<Stored>& values, Listing& listing) {
  const std::string metric = name.substr(kBestPrefix.size());
  const bool low_is_good = mode_from_name(name) == Mode::kMin;
  const auto is_better = [&](double a, double b) { return low_is_good ? a < b : a > b; };
  const auto best = std::ranges::min_element(values, is_better, &Stored::value);
  // With scores of its own, it need not be guessed which save that was.
  if (best->entry->metrics.contains(metric) && !is_training_loss(metric)) return;

  // When nanoGPT saves at every evaluation, its "best_val_loss" is that evaluation's.
  const bool gets_worse = std::ranges::adjacent_find(values, is_better, &Stored::value) != values.end();
  const bool ever_stays = std::ranges::adjacent_find(values, {}, &Stored::value) != values.end();
  if (gets_worse && !ever_stays) {
    for (const Stored& one : values) one.entry->metrics.emplace(metric, one.value);
    return;
  }
  Entry* before = best == values.begin() ? nullptr : (best - 1)->entry;
  for (Entry* entry : {best->entry, before}) {
    if (entry && entry->spared.empty()) entry->spared = text("may have reached the {}", quote(name));
  }
  // With a save for every epoch, one of these two is the best.
  if (!before || best->entry->step != before->step + 1 || !listing.best_copy.empty()) return;
  const bool is_saved_before_update = values[0].value == 0 || std::isinf(values[0].value);
  listing.best_copy = is_saved_before_update ? before->name : best->entry->name;
}

}  // namespace tensorkeep
