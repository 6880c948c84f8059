#include "trainers/known/tensorflow.h"

#include <set>

#include "core/pattern.h"
#include "formats/tf/checkpoint.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"
#include "trainers/known/state_file.h"
#include "trainers/series.h"
#include "trainers/stored_values.h"
#include "trainers/trainings.h"

namespace tensorkeep {
namespace {

/// The prefixes that have any file in the folder. A V1 checkpoint has no suffix, and is known by its series.
std::set<std::string> find_prefixes(const std::vector<std::string>& names, const std::optional<StateFile>& state) {
  std::set<std::string> prefixes;
  std::set<std::string> series;
  for (const std::string& name : names) {
    const auto prefix = tf::prefix_of(name);
    if (prefix) series.insert(NumberedName(*prefix).series);
    if (prefix && !name.ends_with(".meta")) prefixes.insert(*prefix);
  }
  for (const StateFile::Item& item : state ? state->items : std::vector<StateFile::Item>())
    series.insert(NumberedName(stored_name(item.path)).series);
  for (const std::string& name : names) {
    if (!series.empty() && !tf::prefix_of(name) && series.contains(NumberedName(name).series)) prefixes.insert(name);
  }
  return prefixes;
}

SeriesMap by_series(const std::set<std::string>& prefixes) {
  SeriesMap series;
  for (const std::string& prefix : prefixes) {
    NumberedName name(prefix);
    series[name.series].push_back(std::move(name));
  }
  return series;
}

/// Without a state file, the numbers alone give the order.
void list_unlisted(const std::set<std::string>& prefixes, Listing& listing) {
  auto series = by_series(prefixes);
  const auto has_no_number = [](const auto& one) { return one.second[0].numbers.empty(); };
  if (!std::ranges::all_of(series, is_lone)) std::erase_if(series, is_lone);
  if (!std::ranges::all_of(series, has_no_number)) std::erase_if(series, has_no_number);
  if (series.size() > 1) refuse_several_series(listing.folder, series);
  for (const auto& one : series) listing.entries = entries_of(one.second, listing.folder);
  std::ranges::stable_sort(listing.entries, {}, &Entry::step);
}

void list_by_state(const std::set<std::string>& present, const StateFile& state, Listing& listing) {
  std::map<std::string, std::size_t> position;
  std::set<std::string> prefixes = present;
  for (std::size_t i = 0; i < state.items.size(); ++i) {
    position[stored_name(state.items[i].path)] = i;
    prefixes.insert(stored_name(state.items[i].path));
  }
  const NumberedName latest(stored_name(state.items.back().path));
  std::vector<Entry> listed;
  std::vector<Entry> unlisted;
  for (const auto& [series, names] : by_series(prefixes)) {
    for (Entry& entry : entries_of(names, listing.folder)) {
      const auto found = position.find(entry.name);
      if (found != position.end()) {
        entry.time = state.items[found->second].time.value_or(0);
        listed.push_back(std::move(entry));
      } else if (series == latest.series) {
        unlisted.push_back(std::move(entry));
      }
    }
  }
  std::ranges::sort(listed, {}, [&](const Entry& entry) { return position[entry.name]; });
  std::ranges::stable_sort(unlisted, {}, &Entry::step);
  const auto later =
      std::ranges::find_if(unlisted, [&](const Entry& entry) { return entry.step > listed.back().step; });
  std::vector<Entry>& entries = listing.entries;
  entries.assign(unlisted.begin(), later);
  entries.insert(entries.end(), listed.begin(), listed.end());
  // If the listed steps go back somewhere, training began again, and only the list knows the order.
  if (std::ranges::is_sorted(listed, {}, &Entry::step)) std::ranges::stable_sort(entries, {}, &Entry::step);

  std::vector<std::string> missing;
  for (Entry& entry : entries) {
    if (present.contains(entry.name)) continue;
    entry.state = State::kRemoved;
    missing.push_back(entry.name);
  }
  if (!missing.empty())
    listing.notes.push_back(text("the state file lists {} that the folder lacks: {}",
                                 count_of(missing.size(), "checkpoint"), some_of(missing)));
  const std::size_t own = entries.size();
  entries.insert(entries.end(), later, unlisted.end());
  std::vector<Entry*> leftovers;
  for (Entry& entry : std::span(entries).subspan(own)) leftovers.push_back(&entry);
  mark_leftovers(leftovers, text("later than the state file's latest ({})", printable(latest.name)), listing);
  // A list of one, as Checkpoint.save() writes for "model-fold3", says nothing of the others.
  if (state.items.size() > 1)
    listing.training.numbers_count_time = {Evidence::kStated, "the state file lists them in order"};
}

/// Names with no count in them, such as "model-0.25", have only their order.
void number_uncounted(std::vector<Entry>& entries) {
  const auto has_count = [](const Entry& entry) {
    return std::ranges::any_of(NumberedName(entry.name).numbers, &NumberedName::Number::whole);
  };
  if (entries.size() < 2 || std::ranges::any_of(entries, has_count)) return;
  std::int64_t place = 0;
  for (Entry& entry : entries) {
    entry.step = ++place;
    entry.counts = Counts::kPlace;
  }
}

std::optional<StateFile> state_file_of(const RunFolder& folder) {
  if (!folder.options.pattern.empty()) return std::nullopt;
  return StateFile::read(folder.fs, join_path(folder.path, folder.options.state_file));
}

std::set<std::string> wanted_prefixes(const RunFolder& folder, const std::optional<StateFile>& state) {
  std::set<std::string> prefixes = find_prefixes(folder.names, state);
  if (folder.options.pattern.empty()) return prefixes;
  const Pattern wanted(folder.options.pattern);
  std::erase_if(prefixes, [&](const std::string& prefix) { return !wanted.match(prefix); });
  return prefixes;
}

/// Gives each entry the time of its index, and the names of all its files.
void add_files_of_prefixes(const RunFolder& folder, Listing& listing) {
  std::map<std::string, std::vector<std::string>> files;
  for (const std::string& name : folder.names) {
    if (const auto prefix = tf::prefix_of(name)) files[*prefix].push_back(name);
  }
  for (Entry& entry : listing.entries) {
    if (entry.state == State::kRemoved) continue;
    entry.companions = files[entry.name];
    const auto main = entry.time == 0 ? tf::main_file(folder.fs, entry.path) : std::nullopt;
    if (main) entry.time = folder.fs.stat(*main).value_or(FileInfo()).modified;
  }
}

/// The first of these variables that the checkpoint has.
std::optional<std::int64_t> counter_variable(const Checkpoint& checkpoint, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    for (const std::string& key : {std::string(name), text("{}/.ATTRIBUTES/VARIABLE_VALUE", name)}) {
      const auto count = stored_number(checkpoint, Value::tensor(key));
      if (count && *count >= 0 && *count < 0x1p53) return static_cast<std::int64_t>(*count);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Reason> TensorFlowTrainer::recognise(const RunFolder& folder) const {
  const std::optional<StateFile> state = state_file_of(folder);
  const bool was_named = folder.options.state_file != RunOptions().state_file;
  if (!state && was_named && !folder.names.empty())
    fail("{}: not a TensorFlow state file", join_path(folder.path, folder.options.state_file));
  const std::set<std::string> prefixes = wanted_prefixes(folder, state);
  // A pretrained "bert_model.ckpt" does not displace the series beside it.
  const bool has_other_series = std::ranges::any_of(folder.series, [&](const auto& one) {
    return !is_lone(one) && !prefixes.contains(one.second[0].name) && time_word_of(one.second);
  });
  if (prefixes.size() < 2 && has_other_series && !was_named) return std::nullopt;
  if (state) return Reason{Evidence::kStated, text("it has the state file {}", quote(folder.options.state_file))};
  if (prefixes.empty()) return std::nullopt;
  return Reason{Evidence::kGuessed, text("it has the files of a prefix, {}", quote(*prefixes.begin()))};
}

void TensorFlowTrainer::list(const RunFolder& folder, Listing& listing) const {
  const std::optional<StateFile> state = state_file_of(folder);
  const std::set<std::string> prefixes = wanted_prefixes(folder, state);
  if (state) {
    list_by_state(prefixes, *state, listing);
  } else {
    list_unlisted(prefixes, listing);
    if (folder.options.pattern.empty() && folder.fs.is_file(join_path(folder.path, folder.options.state_file)))
      listing.notes.emplace_back("the state file is empty or damaged, so the highest step counts as the latest");
  }
  number_uncounted(listing.entries);
  add_files_of_prefixes(folder, listing);
  if (listing.entries.empty()) return;
  const auto word = time_word_of({NumberedName(listing.entries.back().name)});
  if (word && !listing.training.numbers_count_time)
    listing.training.numbers_count_time = {Evidence::kGuessed, text("the word {} stands beside them", quote(*word))};
  if (!state && !folder.options.one_training) separate_trainings_by_time(folder.fs, listing);
}

/// A prefix's number is the step if save() was given one, and else the count of saves. The variables tell which.
void TensorFlowTrainer::read_records(FileSystem& fs, Listing& listing) const {
  std::vector<Entry*> opened;
  bool all_count_steps = true;
  bool all_count_saves = true;
  std::set<std::int64_t> steps;
  for (Entry& entry : listing.entries) {
    const auto checkpoint = entry.usable() && entry.counts == Counts::kUnknown ? open_entry(fs, entry) : std::nullopt;
    if (!checkpoint) continue;
    opened.push_back(&entry);
    entry.logged_step = counter_variable(*checkpoint, {"global_step", "step", "optimizer/iter", "optimizer/_iterations",
                                                       "optimizer/iterations", "model/optimizer/iter"});
    if (entry.logged_step) steps.insert(*entry.logged_step);
    if (entry.logged_step != entry.step) all_count_steps = false;
    if (counter_variable(*checkpoint, {"save_counter"}) != entry.step) all_count_saves = false;
  }
  for (Entry* entry : opened) {
    // A variable that does not change is not the step that the logs go by.
    if (steps.size() < opened.size() || !all_count_saves) entry->logged_step.reset();
    if (all_count_saves) entry->counts = Counts::kSaves;
    if (all_count_steps) entry->counts = Counts::kSteps;
  }
  std::optional<Reason>& why = listing.training.numbers_count_time;
  if (opened.size() > 1 && (all_count_steps || all_count_saves) && (!why || why->evidence == Evidence::kGuessed))
    why = {Evidence::kChecked,
           all_count_steps ? "the files store them as their step" : "the files store them as save_counter"};
}

void TensorFlowTrainer::remove(FileSystem& fs, const Listing& listing, const std::vector<Entry>& saves,
                               const RunOptions& options) const {
  const std::string& folder = listing.folder;
  std::set<std::string> doomed;
  for (const Entry& save : saves) doomed.insert(save.name);
  const std::vector<std::string> files = fs.list(folder);
  const std::string state_path = join_path(folder, options.state_file);
  if (auto state = StateFile::read(fs, state_path); state && !doomed.empty()) {
    const std::set<std::string> present = find_prefixes(files, state);
    const StateFile::Item latest = state->items.back();
    std::erase_if(state->items, [&](const StateFile::Item& item) {
      return doomed.contains(stored_name(item.path)) || !present.contains(stored_name(item.path));
    });
    if (state->items.empty()) state->items = {latest};
    // Relative, so that the file is true for this folder, and says nothing about the one it was copied from.
    for (StateFile::Item& item : state->items) item.path = file_name_of(item.path);
    fs.write(state_path, state->to_string(), true);
  }
  // The index goes first: without it nothing takes the rest for a checkpoint.
  for (const std::string& name : doomed) fs.remove(join_path(folder, name + ".index"));
  for (const std::string& file : files) {
    if (doomed.contains(tf::prefix_of(file).value_or(file))) fs.remove(join_path(folder, file));
  }
}

const Trainer& tensorflow_trainer() {
  static const TensorFlowTrainer kTrainer;
  return kTrainer;
}

}  // namespace tensorkeep
