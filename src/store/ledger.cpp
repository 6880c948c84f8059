#include "store/ledger.h"

#include <cmath>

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

/// The writer's token in an attempt's name. Other names are never opened or deleted.
std::optional<std::string> token_in(std::string_view name) {
  constexpr std::size_t kTokenSize = 8;
  const std::size_t dash = name.rfind('-');
  if (!name.starts_with("step-") || dash < 6 + kTokenSize ||
      name.find_first_not_of("0123456789abcdef-", 5) != std::string_view::npos)
    return std::nullopt;
  return std::string(name.substr(dash - kTokenSize, kTokenSize));
}

}  // namespace

bool is_own_run(FileSystem& fs, const std::string& folder) {
  return fs.is_directory(join_path(folder, kJournalFolder));
}

Ledger::Ledger(FileSystem& fs, std::string folder, std::string_view journal_folder)
    : folder_(std::move(folder)),
      journal_(fs, join_path(folder_, journal_folder), [this](const Record& record) { apply(record); }) {
  refresh();
}

void Ledger::apply(const Record& record) {
  // Every record is: kind, time, subject, and what its kind adds.
  const auto is = [&](std::string_view kind, std::size_t fields) {
    return record.size() >= fields && record[0] == kind;
  };
  if (is("commit", 5) && token_in(record[2])) {
    apply_commit(record);
  } else if (is("score", 3)) {
    read_metrics(record, 3, notes_[record[2]].metrics);
    notes_[record[2]].scored = true;
  } else if (is("remove", 3)) {
    std::for_each(record.begin() + 2, record.end(), [&](const std::string& name) { apply_removal(name); });
  } else if (is("pin", 5)) {
    notes_[record[2]].pins[record[3]] = number_at(record, 4);
  } else if (is("unpin", 4)) {
    std::erase_if(notes_[record[2]].pins, [&](const auto& pin) { return record[3].empty() || pin.first == record[3]; });
  } else if (is("writer", 5)) {
    writers_.push_back(record[2]);
    if (!record[3].empty())
      criterion_ = {record[3], record[4].empty() ? std::nullopt : std::optional(parse_mode(record[4]))};
  } else {
    ++damaged_records_;
  }
}

void Ledger::apply_commit(const Record& record) {
  Entry entry{.step = parse_int(record[3]).value_or(0),
              .name = record[2],
              .time = number_at(record, 1),
              .state = State::kComplete,
              .counts = Counts::kSteps,
              .finite = record[4] == "finite"};
  read_metrics(record, 5, entry.metrics);
  for (; !line_.empty() && entries_[line_.back()].step >= entry.step; line_.pop_back())
    entries_[line_.back()].state = State::kAbandoned;
  line_.push_back(entries_.size());
  present_.insert(present_.end(), entries_.size());
  index_.emplace(entry.name, entries_.size());
  entries_.push_back(std::move(entry));
}

void Ledger::apply_removal(const std::string& name) {
  notes_[name].removed = true;
  if (const auto found = index_.find(name); found != index_.end()) present_.erase(found->second);
}

void Ledger::annotate(Entry& entry, const std::string& key) const {
  const auto found = notes_.find(key);
  if (found == notes_.end()) return;
  const Notes& notes = found->second;
  for (const auto& [name, value] : notes.metrics) entry.metrics[name] = value;
  entry.evaluated = notes.scored;
  entry.pinned = std::ranges::any_of(notes.pins, [](const auto& pin) { return pin.second > now(); });
}

std::optional<Entry> Ledger::find_step(std::int64_t step) const {
  const auto found = std::ranges::lower_bound(line_, step, {}, [&](std::size_t i) { return entries_[i].step; });
  if (found == line_.end() || entries_[*found].step != step || !present_.contains(*found)) return std::nullopt;
  Entry entry = entries_[*found];
  entry.path = join_path(folder_, entry.name);
  annotate(entry, entry.name);
  return entry;
}

bool Ledger::mentions(std::string_view key_prefix) const {
  const auto found = notes_.lower_bound(key_prefix);
  return found != notes_.end() && found->first.starts_with(key_prefix);
}

Listing Ledger::listing(bool with_removed) const {
  Listing listing{.folder = folder_,
                  .trainer = "tensorkeep",
                  .training = {.is_ours = true,
                               .trainer = {Evidence::kStated, "it has our journal"},
                               .numbers_count_time = Reason{Evidence::kStated, "the journal records each step"}},
                  .metric = criterion_.metric,
                  .mode = criterion_.mode};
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
  if (damaged_records_ > 0) {
    listing.notes.push_back(
        text("{} of the run's journal cannot be read, so a step or a score may be missing; a step's folder still opens "
             "by its path",
             count_of(damaged_records_, "record")));
  }
  return listing;
}

void Ledger::append(Record record) {
  journal_.append([&] { return record; });
}

void Ledger::take_over(const std::string& token, const Criterion& criterion) {
  append(
      {"writer", spelled(now()), token, criterion.metric, criterion.mode ? std::string(name_of(*criterion.mode)) : ""});
}

void Ledger::require_writer(const std::string& token) const {
  if (writers_.empty() || writers_.back() != token) {
    fail<ReplacedError>("{}: another writer has taken this run over, so this one can no longer save or prune", folder_);
  }
}

void Ledger::commit(const std::string& token, const Entry& entry) {
  journal_.append([&] {
    require_writer(token);
    return with_metrics(
        {"commit", spelled(entry.time), entry.name, std::to_string(entry.step), entry.finite ? "finite" : "diverged"},
        entry.metrics);
  });
}

void Ledger::score(const std::string& key, const Metrics& metrics) {
  append(with_metrics({"score", spelled(now()), key}, metrics));
}

bool Ledger::pin(const std::string& key, const std::string& holder, double until) {
  return journal_.append([&]() -> std::optional<Record> {
    if (notes_[key].removed) return std::nullopt;
    return Record{"pin", spelled(now()), key, holder, spelled(until)};
  });
}

void Ledger::unpin(const std::string& key, const std::string& holder) {
  append({"unpin", spelled(now()), key, holder});
}

std::vector<std::string> Ledger::remove(const std::string& token,
                                        const std::function<std::vector<std::string>()>& choose) {
  std::vector<std::string> chosen;
  journal_.append([&]() -> std::optional<Record> {
    if (!token.empty()) require_writer(token);
    chosen = choose();
    if (chosen.empty()) return std::nullopt;
    Record record{"remove", spelled(now())};
    record.insert(record.end(), chosen.begin(), chosen.end());
    return record;
  });
  return chosen;
}

std::string Ledger::attempt_name(std::int64_t step, const std::string& token, std::uint64_t attempt) {
  return text("step-{:09}-{}-{}", step, token, attempt);
}

bool Ledger::is_debris(const std::string& name, const std::string& token) const {
  const auto owner = token_in(name);
  if (!owner) return false;
  if (const auto committed = index_.find(name); committed != index_.end()) return !present_.contains(committed->second);
  // A damaged record may have been this folder's commit.
  const auto own = std::ranges::find(writers_, token);
  return damaged_records_ == 0 && own != writers_.end() && std::find(writers_.begin(), own + 1, *owner) != own + 1;
}

}  // namespace tensorkeep
