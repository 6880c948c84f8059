#include "store/ledger.h"

#include <cmath>
#include <utility>

#include "conventions/save_names.h"
#include "formats/step_names.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Record = Journal::Record;

std::string spelled(double number) { return text("{}", number); }

double number_at(const Record& record, std::size_t index) { return parse_double(record[index]).value_or(NAN); }

Record with_metrics(Record record, const Metrics& metrics) {
  for (const auto& [name, value] : metrics) record.insert(record.end(), {name, spelled(value)});
  return record;
}

void read_metrics(const Record& record, std::size_t first, Metrics& metrics) {
  for (std::size_t i = first; i + 1 < record.size(); i += 2) metrics[record[i]] = number_at(record, i + 1);
}

/// Every record is: kind, time, and what its kind adds.
Record record_of(const char* kind, const std::vector<std::string>& fields) {
  Record record{kind, spelled(now())};
  record.insert(record.end(), fields.begin(), fields.end());
  return record;
}

/// An evaluator that reads version 1 may go on scoring a run until a writer of version 2 has come.
int version_of_kind(std::string_view kind) {
  return kind == "score" || kind == "pin" || kind == "unpin" || kind == "remove" ? 1 : 2;
}

/// A "commit" and an "adopt" start alike.
Record record_of_step(const char* kind, const Entry& entry) {
  return {kind, spelled(entry.time), entry.name, std::to_string(entry.step), entry.finite ? "finite" : "diverged"};
}

Entry entry_from(const Record& record, std::size_t first_metric) {
  Entry entry{.step = parse_int(record[3]).value_or(0),
              .name = record[2],
              .time = number_at(record, 1),
              .state = State::kComplete,
              .counts = Counts::kSteps,
              .finite = record[4] == "finite"};
  read_metrics(record, first_metric, entry.metrics);
  return entry;
}

std::string spelled(const std::optional<Mode>& mode) { return mode ? std::string(name_of(*mode)) : ""; }

Criterion criterion_at(const Record& record, std::size_t index) {
  return {record[index], record[index + 1].empty() ? std::nullopt : std::optional(parse_mode(record[index + 1]))};
}

}  // namespace

bool is_own_run(FileSystem& fs, const std::string& folder) {
  if (fs.is_directory(join_path(folder, kJournalFolder))) return true;
  const std::vector<std::string> names = fs.list(folder);
  const auto is_step = [](const std::string& name) { return parse_attempt(name).has_value(); };
  const auto is_other_save = [&](const std::string& name) { return !is_step(name) && plain_save_number(name); };
  const auto steps = std::ranges::count_if(names, is_step);
  return steps > 0 && steps > std::ranges::count_if(names, is_other_save);
}

Ledger::Ledger(FileSystem& fs, std::string folder, std::string_view journal_folder)
    : folder_(std::move(folder)),
      journal_(fs, join_path(folder_, journal_folder), [this](const Record& record) { apply(record); }) {
  refresh();
}

void Ledger::apply(const Record& record) {
  const auto is = [&](std::string_view kind, std::size_t fields) {
    return record.size() >= fields && record[0] == kind;
  };
  if (is("commit", 5) && parse_attempt(record[2])) {
    // It is there already if the storage took a record twice, or if a new writer adopted the step first.
    if (!index_.contains(record[2])) add_entry(entry_from(record, 5));
  } else if (is("adopt", 9) && parse_attempt(record[2])) {
    apply_adoption(record);
  } else if (is("score", 3)) {
    read_metrics(record, 3, notes_[record[2]].metrics);
    notes_[record[2]].scored = true;
  } else if (is("same", 4)) {
    notes_[record[2]].twin = record[3];
  } else if (is("pin", 5)) {
    notes_[record[2]].pins[record[3]] = number_at(record, 4);
  } else if (is("unpin", 4)) {
    std::erase_if(notes_[record[2]].pins, [&](const auto& pin) { return record[3].empty() || pin.first == record[3]; });
  } else if (is("writer", 5)) {
    writers_.push_back(record[2]);
    if (!record[3].empty()) criterion_ = criterion_at(record, 3);
    rules_.clear();
    read_metrics(record, 5, rules_);
  } else if (is("damage", 3)) {
    notes_[record[2]].damaged = true;
    notes_[record[2]].read_after_reports = ++damage_reports_;
    if (!entries_.empty()) last_step_before_report_ = entries_.back().name;
  } else if (is("repaired", 2)) {
    damaged_records_ = 0;
  } else if (!apply_to_steps(record)) {
    ++damaged_records_;
    writers_before_loss_ = writers_.size();
    if (!entries_.empty()) last_step_before_damage_ = entries_.back().name;
  }
}

/// The kinds that add a list of steps. Returns whether it is one of them.
bool Ledger::apply_to_steps(const Record& record) {
  if (record.size() < 3) return false;
  const std::string& kind = record[0];
  if (kind == "shed") last_shed_.assign(record.begin() + 2, record.end());
  for (const std::string& name : std::span(record).subspan(2)) {
    if (kind == "remove") {
      notes_[name].removed = true;
      notes_[name].thinned_at = number_at(record, 1);
      if (const auto found = index_.find(name); found != index_.end()) present_.erase(found->second);
    } else if (kind == "shed" || kind == "unshed") {
      notes_[name].shed = kind == "shed";
      notes_[name].thinned_at = number_at(record, 1);
    } else if (kind == "sound" || kind == "unsound") {
      notes_[name].damaged = kind == "unsound";
      notes_[name].read_after_reports = damage_reports_;
    } else if (kind == "hold") {
      notes_[name].pins[std::string(kRecoveryHolder)] = HUGE_VAL;
      writers_before_loss_ = writers_.size();
    } else if (kind == "release") {
      notes_[name].pins.erase(std::string(kRecoveryHolder));
    } else {
      return false;
    }
  }
  return true;
}

void Ledger::add_entry(Entry entry) {
  entry.state = strays_.contains(entry.name) ? State::kAbandoned : State::kComplete;
  if (entry.state == State::kComplete) {
    for (; !line_.empty() && entries_[line_.back()].step >= entry.step; line_.pop_back())
      entries_[line_.back()].state = State::kAbandoned;
    line_.push_back(entries_.size());
  }
  if (!was_removed(entry.name)) present_.insert(present_.end(), entries_.size());
  index_[entry.name] = entries_.size();
  entries_.push_back(std::move(entry));
}

/// Clocks differ between machines, so times decide only where the journal cannot.
bool Ledger::was_saved_after(const Entry& entry, const Entry& other) const {
  const Attempt first = parse_attempt(entry.name).value_or(Attempt());
  const Attempt second = parse_attempt(other.name).value_or(Attempt());
  if (first.writer == second.writer) return first.number > second.number;
  const auto first_writer = std::ranges::find(writers_, first.writer);
  const auto second_writer = std::ranges::find(writers_, second.writer);
  if (first_writer == writers_.end() || second_writer == writers_.end()) return entry.time > other.time;
  return first_writer > second_writer;
}

void Ledger::apply_adoption(const Record& record) {
  Entry entry = entry_from(record, 9);
  notes_[entry.name].removed = false;
  notes_[entry.name].shed = record[6] == "shed";
  if (criterion_.metric.empty()) criterion_ = criterion_at(record, 7);
  if (const auto known = index_.find(entry.name); known != index_.end()) {
    present_.insert(known->second);
    return;
  }
  if (record[5] == "abandoned") strays_.insert(entry.name);
  auto place = entries_.end();
  while (place != entries_.begin() && was_saved_after(*std::prev(place), entry)) --place;
  if (place == entries_.end()) {
    add_entry(std::move(entry));
    return;
  }
  // Which steps are abandoned follows from their order, so it is worked out anew.
  entries_.insert(place, std::move(entry));
  line_.clear();
  present_.clear();
  for (Entry& one : std::exchange(entries_, {})) add_entry(std::move(one));
}

const Ledger::Notes& Ledger::notes_on(const std::string& key) const {
  static const Notes kNone;
  const auto found = notes_.find(key);
  return found == notes_.end() ? kNone : found->second;
}

void Ledger::annotate(Entry& entry, const std::string& key) const {
  constexpr int kMostTwins = 100;
  const Notes& notes = notes_on(key);
  for (const auto& [name, value] : notes.metrics) entry.metrics[name] = value;
  entry.evaluated = notes.scored;
  entry.resumable = !notes.shed;
  entry.was_found_damaged = notes.damaged;
  entry.pinned = std::ranges::any_of(notes.pins, [](const auto& pin) { return pin.second > now(); });
  const Notes* twin = &notes;
  for (int count = 0; !twin->twin.empty() && count < kMostTwins; ++count) {
    twin = &notes_on(twin->twin);
    entry.metrics.insert(twin->metrics.begin(), twin->metrics.end());
    if (twin->scored) entry.evaluated = true;
  }
}

std::optional<Entry> Ledger::find_step(std::int64_t step) const {
  const auto found = std::ranges::lower_bound(line_, step, {}, [&](std::size_t i) { return entries_[i].step; });
  if (found == line_.end() || entries_[*found].step != step || !present_.contains(*found)) return std::nullopt;
  Entry entry = entries_[*found];
  entry.path = join_path(folder_, entry.name);
  annotate(entry, entry.name);
  return entry;
}

std::vector<std::string> Ledger::present(std::size_t most) const {
  std::vector<std::string> names;
  for (auto i = present_.rbegin(); i != present_.rend() && names.size() < most; ++i) names.push_back(entries_[*i].name);
  return names;
}

bool Ledger::is_present(const std::string& name) const { return index_.contains(name) && !was_removed(name); }

bool Ledger::was_removed(const std::string& name) const { return notes_on(name).removed; }

double Ledger::time_of_thinning(const std::string& name) const { return notes_on(name).thinned_at; }

bool Ledger::was_shed(const std::string& name) const { return notes_on(name).shed; }

bool Ledger::precedes(const std::string& name, const std::string& other) const {
  return index_.contains(name) && index_.contains(other) && index_.at(name) < index_.at(other);
}

bool Ledger::is_in_doubt(const std::string& name) const {
  const bool was_there = name == last_step_before_report_ || precedes(name, last_step_before_report_);
  return was_there && notes_on(name).read_after_reports < damage_reports_;
}

bool Ledger::was_found_damaged(const std::string& name) const { return notes_on(name).damaged; }

std::vector<std::string> Ledger::held() const {
  std::vector<std::string> names = present();
  std::erase_if(names, [&](const std::string& name) { return !notes_on(name).pins.contains(kRecoveryHolder); });
  return names;
}

bool Ledger::mentions(std::string_view key_prefix) const {
  const auto found = notes_.lower_bound(key_prefix);
  return found != notes_.end() && found->first.starts_with(key_prefix);
}

std::vector<std::string> Ledger::present_before_damage() const {
  if (damaged_records_ == 0 || last_step_before_damage_.empty()) return {};
  std::vector<std::string> names = present();
  std::erase_if(names, [&](const std::string& name) { return precedes(last_step_before_damage_, name); });
  return names;
}

Ledger::Writer Ledger::standing_of(const std::string& token) const {
  const auto certain = std::span(writers_).subspan(writers_before_loss_);
  if (std::ranges::count(certain, token) == 0) return Writer::kUncertain;
  return token == writers_.back() ? Writer::kCurrent : Writer::kReplaced;
}

Listing Ledger::listing(bool with_removed) const {
  Listing listing{.folder = folder_,
                  .trainer = "tensorkeep",
                  .training = {.is_ours = true,
                               .trainer = {Evidence::kStated, length() > 0 ? "it has our journal" : "it has our steps"},
                               .numbers_count_time = Reason{Evidence::kStated, "the journal records each step"}},
                  .metric = criterion_.metric,
                  .mode = criterion_.mode,
                  .rules = rules_,
                  .has_damaged_records = damaged_records_ > 0};
  const auto add = [&](std::size_t i, bool present) {
    Entry& entry = listing.entries.emplace_back(entries_[i]);
    entry.path = join_path(folder_, entry.name);
    entry.state_is_checked = true;
    annotate(entry, entry.name);
    if (!present) entry.state = State::kRemoved;
  };
  listing.entries.reserve(with_removed ? entries_.size() : present_.size());
  auto next_present = present_.begin();
  for (std::size_t i = 0; with_removed && i < entries_.size(); ++i) {
    const bool present = next_present != present_.end() && *next_present == i;
    if (present) ++next_present;
    if (present || entries_[i].state != State::kAbandoned) add(i, present);
  }
  for (; next_present != present_.end(); ++next_present) add(*next_present, true);
  return listing;
}

void Ledger::append(Record record) {
  if (is_recording_) {
    journal_.append([&] { return record; }, version_of_kind(record[0]));
  } else {
    apply(record);
  }
}

void Ledger::take_over(const std::string& token, const Criterion& criterion, const Metrics& rules) {
  append(with_metrics(record_of("writer", {token, criterion.metric, spelled(criterion.mode)}), rules));
}

void Ledger::require_writer(const std::string& token) const {
  if (!is_writer(token)) {
    fail<ReplacedError>("{}: another writer has taken this run over, so this one can no longer save or prune", folder_);
  }
}

void Ledger::commit(const std::string& token, const Entry& entry) {
  const auto compose = [&]() -> std::optional<Record> {
    if (index_.contains(entry.name) && !strays_.contains(entry.name)) return std::nullopt;
    require_writer(token);
    return with_metrics(record_of_step("commit", entry), entry.metrics);
  };
  journal_.append(compose, version_of_kind("commit"));
}

void Ledger::share_scores(const std::string& later, const std::string& earlier) {
  append(record_of("same", {later, earlier}));
}

void Ledger::score(const std::string& key, const Metrics& metrics) {
  append(with_metrics(record_of("score", {key}), metrics));
}

bool Ledger::pin(const std::string& key, const std::string& holder, double until) {
  return journal_.append([&]() -> std::optional<Record> {
    if (was_removed(key)) return std::nullopt;
    return record_of("pin", {key, holder, spelled(until)});
  });
}

void Ledger::unpin(const std::string& key, const std::string& holder) { append(record_of("unpin", {key, holder})); }

std::vector<std::string> Ledger::append_choice(const char* kind, const std::string& token, const Chooser& choose) {
  std::vector<std::string> chosen;
  const auto compose = [&]() -> std::optional<Record> {
    if (!token.empty()) require_writer(token);
    chosen = choose();
    return chosen.empty() ? std::nullopt : std::optional(record_of(kind, chosen));
  };
  journal_.append(compose, version_of_kind(kind));
  return chosen;
}

std::vector<std::string> Ledger::remove(const std::string& token, const Chooser& choose) {
  return append_choice("remove", token, choose);
}

std::vector<std::string> Ledger::shed(const std::string& token, const Chooser& choose) {
  return append_choice("shed", token, choose);
}

void Ledger::unshed(const std::vector<std::string>& names) {
  if (!names.empty()) append(record_of("unshed", names));
}

void Ledger::adopt(const Entry& entry, const Criterion& criterion) {
  Record record = record_of_step("adopt", entry);
  record.insert(record.end(), {entry.state == State::kAbandoned ? "abandoned" : "complete",
                               entry.resumable ? "resumable" : "shed", criterion.metric, spelled(criterion.mode)});
  append(with_metrics(std::move(record), entry.metrics));
}

void Ledger::hold(const std::vector<std::string>& names) {
  if (!names.empty()) append(record_of("hold", names));
}

std::vector<std::string> Ledger::release_held() {
  return append_choice("release", "", [&] { return held(); });
}

void Ledger::mark_repaired() { append(record_of("repaired", {})); }

void Ledger::record_verdict(const std::vector<std::string>& names, bool are_sound) {
  if (!names.empty()) append(record_of(are_sound ? "sound" : "unsound", names));
}

void Ledger::report_damage(const std::string& name) { append(record_of("damage", {name})); }

}  // namespace tensorkeep
