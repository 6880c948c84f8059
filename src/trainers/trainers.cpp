#include "trainers/trainers.h"

#include <cerrno>

#include "containers/json.h"
#include "core/pattern.h"
#include "formats/format.h"
#include "formats/locate.h"
#include "io/paths.h"
#include "runs/list.h"
#include "tensorkeep/core/text.h"
#include "trainers/layouts.h"
#include "trainers/logs/scores.h"

namespace tensorkeep {
namespace {

bool is_named_for_checkpoints(std::string_view name) {
  static const Pattern kName(R"((checkpoints?|ckpts?|weights|saves?|(saved_)?models|snapshots)$)");
  return kName.match(name).has_value();
}

/// The subfolder that holds the checkpoints of a folder that has none of its own.
std::optional<std::string> inner_folder(FileSystem& fs, const std::string& folder,
                                        const std::vector<std::string>& names, const RunOptions& options) {
  static const Pattern kLightningFolder(R"((lightning_logs|version_\d+)$)");
  std::vector<std::string> found;
  std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
    return (is_named_for_checkpoints(name) || kLightningFolder.match(name)) && fs.is_directory(join_path(folder, name));
  });
  if (std::ranges::count(found, "checkpoints") > 0) found = {"checkpoints"};
  // Lightning starts a version for every test, and for every training that fails at once.
  const auto is_empty = [&](const std::string& name) {
    return list_run(fs, join_path(folder, name), options, Detail::kCheckpoints).entries.empty();
  };
  if (found.size() > 1) std::erase_if(found, is_empty);
  if (found.size() > 1) fail("{}: holds several runs: {}\n  hint: name one of them", folder, some_of(found, 6));
  return found.empty() ? std::nullopt : std::optional(join_path(folder, found[0]));
}

Checkpoint open_whole(FileSystem& fs, const Entry& entry) {
  if (!entry.marker.empty()) {
    const auto json = fs.read_if_present(join_path(entry.path, entry.marker));
    if (!json) damaged("{}: {} is missing", entry.path, entry.marker);
    with_context(join_path(entry.path, entry.marker), [&] { parse_json(*json); });
  }
  const auto file = find_checkpoint(fs, entry.path);
  if (!file) return open_parts(fs, entry.path);
  Checkpoint checkpoint = read_file(fs, *file);
  if (checkpoint.tensors.empty() && checkpoint.tree.is_null() && checkpoint.format != "tensorkeep")
    damaged("{}: it holds no tensors", entry.path);
  return checkpoint;
}

}  // namespace

Listing list_other_trainer(FileSystem& fs, const std::string& folder, const RunOptions& options, Detail detail) {
  std::vector<std::string> names = fs.list(folder);
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  auto tensorflow = list_tensorflow(fs, folder, names, options);
  Listing listing = tensorflow ? *tensorflow : list_numbered(fs, folder, names, options);
  if (listing.entries.empty() && !tensorflow) {
    if (const auto inner = inner_folder(fs, folder, names, options)) return list_run(fs, *inner, options, detail);
  }
  if (detail == Detail::kScores) {
    tensorflow ? add_athena_scores(fs, listing) : add_recorded_scores(fs, listing);
    if (listing.trainer != kHuggingFace) add_scores_from_found_logs(fs, folder, options, listing);
  }
  return listing;
}

bool check(FileSystem& fs, Entry& entry) {
  if (entry.state == State::kUnchecked) open_entry(fs, entry);
  return entry.state == State::kComplete;
}

void mark_leftovers(std::span<Entry> entries, std::string_view why, Listing& listing) {
  std::vector<std::string> names;
  for (Entry& entry : entries) {
    entry.state = State::kLeftover;
    names.push_back(entry.name);
  }
  if (!names.empty())
    listing.notes.push_back(text("ignored {}, {}: {}", count_of(names.size(), "leftover"), why, some_of(names)));
}

std::vector<std::string> unreadable_logs(FileSystem& /*fs*/, const Listing& listing, const RunOptions& /*options*/) {
  return listing.unreadable_logs;
}

std::optional<Checkpoint> open_entry(FileSystem& fs, Entry& entry) {
  const auto settle = [&](State state, std::string problem) {
    if (entry.usable()) entry.state = state;
    entry.problem = std::move(problem);
    return std::nullopt;
  };
  try {
    // Orbax's tensors are not read.
    Checkpoint checkpoint = is_orbax_step(fs, entry.path) ? Checkpoint() : open_whole(fs, entry);
    settle(State::kComplete, "");
    return checkpoint;
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
    return settle(State::kIncomplete, error.what());
  } catch (const Error& error) {
    return settle(State::kIncomplete, error.what());
  }
}

}  // namespace tensorkeep
