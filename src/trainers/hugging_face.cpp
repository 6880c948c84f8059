#include "containers/json.h"
#include "conventions/metrics.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/facts/ranking.h"
#include "trainers/layouts.h"

namespace tensorkeep {
namespace {

void add_evaluations(const Value& record, Metrics& metrics) {
  for (const auto& [name, value] : record.entries()) {
    if (value.is_number() && name.str() != "step" && name.str() != "epoch" && !name.str().starts_with("train_"))
      metrics[name.str()] = value.number();
  }
}

/// The Trainer records its best value, but not the metric's name: that is the one that had this value.
void find_trainer_metric(const Value& state, Listing& listing) {
  const Value& best = state["best_metric"];
  std::map<std::string, std::vector<double>> values;
  for (const Value& record : state["log_history"].items()) {
    for (const auto& [name, value] : record.entries()) {
      if (name.str().starts_with("eval_") && value.is_number()) values[name.str()].push_back(value.number());
    }
  }
  std::erase_if(
      values, [&](const auto& one) { return !best.is_number() || std::ranges::count(one.second, best.number()) == 0; });
  if (values.size() != 1) return;
  listing.metric = values.begin()->first;
  const auto [low, high] = std::ranges::minmax(values.begin()->second);
  if (low != high && !mode_from_name(listing.metric) && (best.number() == low || best.number() == high))
    listing.mode = best.number() == low ? Mode::kMin : Mode::kMax;
}

Value trainer_state(FileSystem& fs, const Entry& entry) {
  return parse_json(fs.read(join_path(entry.path, entry.marker)));
}

/// Within one training, each state's history is the beginning of the next one's.
bool histories_conflict(const Value& a, const Value& b) {
  const auto& first = a["log_history"].items();
  const auto& second = b["log_history"].items();
  for (std::size_t i = 0; i < std::min(first.size(), second.size()); ++i) {
    if (first[i]["step"] == second[i]["step"] && to_json(first[i]) != to_json(second[i])) return true;
  }
  return false;
}

}  // namespace

void mark_earlier_hugging_face_training(FileSystem& fs, Listing& listing) {
  // Times alone prove nothing, as copying a run changes them.
  std::vector<Entry*> by_time;
  by_time.reserve(listing.entries.size());
  for (Entry& entry : listing.entries) by_time.push_back(&entry);
  std::ranges::stable_sort(by_time, {}, &Entry::time);
  if (by_time.empty() || by_time.back() == &listing.entries.back()) return;
  const auto whole =
      std::ranges::find_if(by_time.rbegin(), by_time.rend(), [&](Entry* one) { return check(fs, *one); });
  if (whole == by_time.rend()) return;
  const std::span<Entry> higher(*whole + 1, listing.entries.data() + listing.entries.size());
  const auto other = std::ranges::find_if(higher, [&](Entry& entry) { return check(fs, entry); });
  if (other != higher.end() && histories_conflict(trainer_state(fs, **whole), trainer_state(fs, *other)))
    mark_leftovers(higher, text("from an earlier training than {}", (*whole)->name), listing);
}

void add_hugging_face_scores(FileSystem& fs, Listing& listing) {
  Value newest;
  // Each is scored from its own state: a later one may be from another training in the same folder.
  for (Entry& entry : listing.entries) {
    if (!check(fs, entry)) continue;
    newest = trainer_state(fs, entry);
    for (const Value& record : newest["log_history"].items()) {
      if (record["step"] == Value(entry.step)) add_evaluations(record, entry.metrics);
    }
  }
  find_trainer_metric(newest, listing);
  std::map<std::int64_t, Metrics> gone;
  for (const Value& record : newest["log_history"].items()) {
    if (record["step"].is(Value::Kind::kInt) && contains(to_json(record), "\"eval_"))
      add_evaluations(record, gone[record["step"].integer()]);
  }
  for (const Entry& entry : listing.entries) gone.erase(entry.step);
  for (auto& [step, metrics] : gone) {
    listing.entries.push_back({.step = step,
                               .name = text("checkpoint-{}", step),
                               .metrics = std::move(metrics),
                               .state = State::kRemoved,
                               .counts = Counts::kSteps});
  }
  std::ranges::stable_sort(listing.entries, {}, &Entry::step);
}

}  // namespace tensorkeep
