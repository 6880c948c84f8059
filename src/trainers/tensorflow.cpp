#include <set>

#include "core/pattern.h"
#include "formats/tf/checkpoint.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/layouts.h"
#include "trainers/series.h"
#include "trainers/state_file.h"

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
      if (found != position.end()) entry.time = state.items[found->second].time.value_or(0);
      if (found != position.end() || series == latest.series)
        (found != position.end() ? listed : unlisted).push_back(std::move(entry));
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
  mark_leftovers(std::span(entries).subspan(own),
                 text("later than the state file's latest ({})", printable(latest.name)), listing);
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

}  // namespace

std::optional<Listing> list_tensorflow(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                                       const RunOptions& options) {
  const std::string state_path = join_path(folder, options.state_file);
  std::optional<StateFile> state = options.pattern.empty() ? StateFile::read(fs, state_path) : std::nullopt;
  if (!state && options.state_file != RunOptions().state_file && !names.empty())
    fail("{}: not a TensorFlow state file", state_path);
  std::set<std::string> prefixes = find_prefixes(names, state);
  if (!options.pattern.empty())
    std::erase_if(prefixes,
                  [wanted = Pattern(options.pattern)](const std::string& prefix) { return !wanted.match(prefix); });
  if (!state && prefixes.empty()) return std::nullopt;
  Listing listing{.folder = folder, .trainer = std::string(kTensorFlow)};
  if (state) {
    list_by_state(prefixes, *state, listing);
  } else {
    list_unlisted(prefixes, listing);
    if (options.pattern.empty() && fs.is_file(state_path))
      listing.notes.emplace_back("the state file is empty or damaged, so the highest step counts as the latest");
  }
  number_uncounted(listing.entries);
  for (Entry& entry : listing.entries) {
    const auto file = entry.time == 0 && entry.state != State::kRemoved ? tf::main_file(fs, entry.path) : std::nullopt;
    if (file) entry.time = fs.stat(*file).value_or(FileInfo()).modified;
  }
  return listing;
}

void remove_tensorflow_checkpoints(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names,
                                   const RunOptions& options) {
  const std::set<std::string> doomed(names.begin(), names.end());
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

}  // namespace tensorkeep
