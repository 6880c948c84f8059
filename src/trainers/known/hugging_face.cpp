#include <cerrno>
#include <cmath>

#include "containers/json.h"
#include "conventions/metrics.h"
#include "formats/format.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"
#include "trainers/stored_values.h"
#include "trainers/trainer.h"
#include "trainers/trainings.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kTrainerState = "trainer_state.json";
constexpr std::string_view kTrainingArguments = "training_args.bin";

/// Null if it is missing or cut short, which check() reports.
Value trainer_state_of(FileSystem& fs, const Entry& entry) {
  const auto json = fs.read_if_present(join_path(entry.path, kTrainerState));
  try {
    return json ? parse_json(*json) : Value();
  } catch (const DamagedError&) {
    return {};
  }
}

/// The records of a state's history, as the Trainer spells them. Parsing hundreds of long histories would take seconds,
/// and even reading them takes time that grows with the square of their number. So only their ends are read.
class HistoryText {
 public:
  HistoryText(FileSystem& fs, const Entry& entry) {
    constexpr std::uint64_t kEndBytes = 4096;
    try {
      file_ = fs.open(join_path(entry.path, kTrainerState));
    } catch (const IoError& error) {
      if (error.code() != ENOENT) throw;
      return;
    }
    const std::uint64_t size = std::min(file_->size(), kEndBytes);
    const std::uint64_t tail_offset = file_->size() - size;
    const std::string head = read_range(*file_, 0, size);
    const std::string tail = tail_offset == 0 ? head : read_range(*file_, tail_offset, size);
    const std::size_t start = head.find("\n  \"log_history\": [\n");
    const std::size_t end = tail.find("\n  ],\n  \"logging_steps\"");
    if (start == std::string::npos || end == std::string::npos || tail_offset + end <= start) return;
    start_ = start;
    size_ = tail_offset + end - start;
    first_ = head.substr(start, size_);
    last_ = tail.substr(end - std::min<std::uint64_t>(end, size_), std::min<std::uint64_t>(end, size_));
  }

  /// False if the file is missing, cut short, or spelled otherwise.
  bool is_known() const { return size_ > 0; }

  /// Whether it has the first and the last records of `earlier`, at the same bytes.
  bool continues(const HistoryText& earlier) const {
    constexpr std::uint64_t kSeveralRecords = 1024;
    if (!earlier.is_known() || earlier.size_ > size_) return false;
    if (earlier.last_.size() < std::min(earlier.size_, kSeveralRecords)) return false;
    return read_range(*file_, start_, earlier.first_.size()) == earlier.first_ &&
           read_range(*file_, start_ + earlier.size_ - earlier.last_.size(), earlier.last_.size()) == earlier.last_;
  }

 private:
  SourcePtr file_;
  std::uint64_t start_ = 0;
  std::uint64_t size_ = 0;
  std::string first_;
  std::string last_;
};

enum class Kinship : std::uint8_t { kSameTraining, kOtherTraining, kUnknown };

/// Within one training, each state's history is the beginning of the next one's. The summary that ends a training is
/// an exception: a resume from the last save goes on without it.
Kinship kinship_of(const Value& first_state, const Value& second_state) {
  const auto history_of = [](const Value& state) {
    std::vector<Value> records = state["log_history"].items();
    std::erase_if(records, [](const Value& record) { return !record["train_runtime"].is_null(); });
    return records;
  };
  const std::vector<Value> first = history_of(first_state);
  const std::vector<Value> second = history_of(second_state);
  if (first.empty() || second.empty()) return Kinship::kUnknown;
  const auto [in_first, in_second] = std::ranges::mismatch(first, second);
  if (in_first == first.end() || in_second == second.end()) return Kinship::kSameTraining;
  // Only the Trainer itself, which always records "max_steps", is known to keep all. A script may write the latest
  // alone.
  const bool is_trainers_own = !first_state["max_steps"].is_null() || !second_state["max_steps"].is_null();
  const bool disagree_on_one_step = (*in_first)["step"] == (*in_second)["step"];
  return is_trainers_own || disagree_on_one_step ? Kinship::kOtherTraining : Kinship::kUnknown;
}

void add_evaluations(const Value& record, Metrics& metrics) {
  for (const auto& [name, value] : record.entries()) {
    if (value.is_number() && name.str() != "step" && name.str() != "epoch" && !name.str().starts_with("train_"))
      metrics.emplace(name.str(), value.number());
  }
}

/// The Trainer records its best value, but neither the metric's name nor its direction. It is the metric that had this
/// value, at the end that the value is at.
void find_trainers_metric(const Value& state, Listing& listing) {
  const Value& best = state["best_metric"];
  if (!best.is_number()) return;
  std::map<std::string, std::vector<double>> values;
  for (const Value& record : state["log_history"].items()) {
    for (const auto& [name, value] : record.entries()) {
      if (name.str().starts_with("eval_") && value.is_number()) values[name.str()].push_back(value.number());
    }
  }
  std::erase_if(values, [&](const auto& one) { return std::ranges::count(one.second, best.number()) == 0; });
  if (values.size() != 1) return;
  listing.metric = values.begin()->first;
  const std::vector<double>& scores = values.begin()->second;
  const auto [low, high] = std::ranges::minmax(scores);
  // Older versions update the best only when they save, so the first of a few evaluations proves nothing.
  const bool is_only_first = best.number() == scores.front() && scores.size() < 3 && mode_from_name(listing.metric);
  if (low == high || is_only_first) return;
  if (best.number() == low) listing.mode = Mode::kMin;
  if (best.number() == high) listing.mode = Mode::kMax;
}

/// "steps", "epoch", "best" or "no"; empty if it is not known. The state has a "save_steps" under any of them.
std::string save_strategy_of(FileSystem& fs, const std::string& save) {
  try {
    const Value strategy = read_file(fs, join_path(save, kTrainingArguments)).tree["save_strategy"];
    // A member of an enum is pickled as a call with its value.
    return (strategy.instance() ? strategy.instance()->arguments.item(0) : strategy).str_or("");
  } catch (const Error&) {
    return "";
  }
}

/// Whether the Trainer's settings had it save at this step.
bool is_step_of_save(std::int64_t step, const std::string& strategy, const Value& state) {
  const auto positive = [&](const char* name) { return state[name].is_number() && state[name].number() > 0; };
  double period = 0;
  if (strategy == "steps" && positive("save_steps")) period = state["save_steps"].number();
  if (strategy == "epoch" && positive("global_step") && positive("epoch"))
    period = std::round(state["global_step"].number() / state["epoch"].number());
  return period >= 1 && step > 0 && std::fmod(static_cast<double>(step), period) == 0;
}

/// Evaluations whose saves are gone, or were never made. `state` is that of the folder `newest_save`.
void add_evaluations_without_saves(FileSystem& fs, const Value& state, const std::string& newest_save,
                                   Listing& listing) {
  const auto is_evaluation = [](const Value::Entry& field) { return field.first.str().starts_with("eval_"); };
  std::map<std::int64_t, Metrics> gone;
  for (const Value& record : state["log_history"].items()) {
    if (record["step"].is(Value::Kind::kInt) && std::ranges::any_of(record.entries(), is_evaluation))
      add_evaluations(record, gone[record["step"].integer()]);
  }
  for (const Entry& entry : listing.entries) gone.erase(entry.step);
  if (gone.empty()) return;
  const std::string strategy = save_strategy_of(fs, newest_save);
  const std::string best = file_name_of(state["best_model_checkpoint"].str_or(""));
  for (auto& [step, metrics] : gone) {
    const std::string name = text("checkpoint-{}", step);
    const bool was_saved = name == best || is_step_of_save(step, strategy, state);
    listing.entries.push_back({.step = step,
                               .name = name,
                               .metrics = std::move(metrics),
                               .state = was_saved ? State::kRemoved : State::kLogged,
                               .counts = Counts::kSteps});
  }
  std::ranges::stable_sort(listing.entries, {}, &Entry::step);
}

/// "checkpoint-500/", finished once it has "trainer_state.json", which holds the scores of the training so far.
class HuggingFace final : public Trainer {
 public:
  std::string_view name() const override { return "Hugging Face"; }

  /// A loop that calls save_pretrained() gives its folders the same names, but writes neither of these files.
  std::optional<Reason> recognise(const RunFolder& folder) const override {
    for (const std::string_view file : {kTrainerState, kTrainingArguments}) {
      if (folder.any_save_has("checkpoint-#", file)) return Reason{Evidence::kStated, text("its saves hold {}", file)};
    }
    return std::nullopt;
  }

  Ownership owns(const std::string& series) const override {
    return series == "checkpoint-#" ? Ownership::kOwn : Ownership::kForeign;
  }

  void describe(const RunFolder& /*folder*/, std::vector<Entry>& entries) const override {
    for (Entry& entry : entries) {
      entry.marker = kTrainerState;
      entry.counts = Counts::kSteps;
    }
  }

  std::string_view file_written_last() const override { return kTrainerState; }

  bool separate_trainings(FileSystem& fs, Listing& listing) const override {
    std::vector<Entry*> by_time;
    for (Entry& entry : listing.entries) {
      if (entry.usable()) by_time.push_back(&entry);
    }
    std::ranges::stable_sort(by_time, {}, &Entry::time);
    const auto has_state = [&](const Entry* entry) {
      return HistoryText(fs, *entry).is_known() || !trainer_state_of(fs, *entry).is_null();
    };
    while (!by_time.empty() && !has_state(by_time.back())) by_time.pop_back();
    if (by_time.empty()) return false;
    const HistoryText current_history(fs, *by_time.back());
    Value current;
    std::vector<Entry*> leftovers;
    bool all_are_known = true;
    for (Entry* entry : std::span(by_time).first(by_time.size() - 1)) {
      if (current_history.continues(HistoryText(fs, *entry))) continue;
      if (current.is_null()) current = trainer_state_of(fs, *by_time.back());
      const Kinship kinship = kinship_of(current, trainer_state_of(fs, *entry));
      if (kinship == Kinship::kOtherTraining) leftovers.push_back(entry);
      if (kinship == Kinship::kUnknown) all_are_known = false;
    }
    mark_leftovers(leftovers, text("from an earlier training than {}", by_time.back()->name), listing);
    return all_are_known;
  }

  void read_records(FileSystem& fs, Listing& listing) const override {
    Value newest;
    const Entry* newest_entry = nullptr;
    for (auto entry = listing.entries.rbegin(); entry != listing.entries.rend() && newest.is_null(); ++entry) {
      if (entry->usable()) newest = trainer_state_of(fs, *entry);
      if (!newest.is_null()) newest_entry = &*entry;
    }
    const std::string newest_save = newest_entry ? newest_entry->path : "";
    const auto newest_history = newest_entry ? std::optional(HistoryText(fs, *newest_entry)) : std::nullopt;
    for (Entry& entry : listing.entries) {
      // Most histories are only the beginning of the newest, and need not be parsed.
      if (entry.usable() && newest_history && newest_history->continues(HistoryText(fs, entry))) continue;
      const Value state = trainer_state_of(fs, entry);
      for (const Value& record : state["log_history"].items()) {
        if (record["step"] == Value(entry.step)) add_evaluations(record, entry.metrics);
      }
    }
    // An evaluation at the end of an epoch comes after a save at that step, so only later states have it.
    std::map<std::int64_t, Metrics> later_scores;
    for (const Value& record : newest["log_history"].items()) {
      if (record["step"].is(Value::Kind::kInt)) add_evaluations(record, later_scores[record["step"].integer()]);
    }
    for (Entry& entry : listing.entries) {
      if (entry.usable()) entry.metrics.merge(later_scores[entry.step]);
    }
    find_trainers_metric(newest, listing);
    if (Entry* best = listing.find(file_name_of(newest["best_model_checkpoint"].str_or(""))))
      best->spared = "the Trainer's best";
    add_evaluations_without_saves(fs, newest, newest_save, listing);
  }

  bool records_every_score() const override { return true; }
};

}  // namespace

const Trainer& hugging_face_trainer() {
  static const HuggingFace kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
