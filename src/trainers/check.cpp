#include "trainers/check.h"

#include <cerrno>
#include <set>

#include "containers/json.h"
#include "conventions/file_names.h"
#include "conventions/save_names.h"
#include "formats/format.h"
#include "io/paths.h"
#include "saves/outline.h"
#include "saves/parts.h"
#include "saves/survey.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/statistics.h"

namespace tensorkeep {
namespace {

void settle(Entry& entry, State state, std::string problem) {
  if (!entry.usable()) return;
  entry.state = state;
  entry.problem = std::move(problem);
}

/// Returns whether it is there. Throws DamagedError if it is cut short.
bool check_marker(FileSystem& fs, const Entry& entry) {
  const std::string path = join_path(entry.path, entry.marker);
  const auto content = fs.read_if_present(path);
  if (content && path.ends_with(".json")) with_context(path, [&] { check_json(*content); });
  return content.has_value();
}

void settle_without_model(const Save& save, Entry& entry) {
  const bool has_unknown_layout = std::ranges::any_of(save.files, [](const SaveFile& file) {
    const bool is_being_written = base_name(file.name).starts_with('.') || is_partial_name(file.name);
    return (file.kind == FileKind::kUnknown || file.kind == FileKind::kModel) && !is_being_written;
  });
  if (has_unknown_layout) {
    settle(entry, State::kUnreadable, text("{}: it holds no model that we know", entry.path));
  } else {
    mark_unfinished(entry, "its weights are missing");
  }
}

Checkpoint open_with_weights(FileSystem& fs, const Save& save, const Part& part) {
  Checkpoint checkpoint = open_part(fs, save, part);
  const bool is_empty = checkpoint.tensors.empty() && checkpoint.tree.is_null();
  if (is_empty && !find_format(checkpoint.format)->is_run_step) damaged("{}: it holds no tensors", checkpoint.path);
  if (const auto empty = empty_weights(checkpoint); !empty.empty())
    damaged("{}: it was saved without the values of {}, whose shape is [0]", checkpoint.path, some_of(empty));
  return checkpoint;
}

struct OpenedSave {
  /// With the headers of each part that opens by itself.
  Save save;
  /// Those of its main or first model, or of its first piece.
  std::shared_ptr<const Checkpoint> main;
};

std::optional<OpenedSave> open_all_headers(FileSystem& fs, Entry& entry, Need need) {
  if (!entry.marker.empty() && !check_marker(fs, entry)) {
    mark_unfinished(entry, text("{} is missing", entry.marker));
    return std::nullopt;
  }
  Save save = survey(fs, entry);
  if (!save.inner_run.empty()) {
    settle(entry, State::kLeftover, text("{}: it holds a run of its own, with {}", entry.path, quote(save.inner_run)));
    entry.spared = "holds a run of its own";
    return std::nullopt;
  }
  if (save.parts.empty()) {
    settle_without_model(save, entry);
    return std::nullopt;
  }
  std::shared_ptr<const Checkpoint> main;
  for (Part& part : save.parts) {
    if (!part.lack.empty()) {
      mark_unfinished(entry, part.lack);
      return std::nullopt;
    }
    if (!part.refusal.empty()) {
      std::optional<Checkpoint> piece = check_piece_headers(fs, save, part);
      if (piece && !main) main = std::make_shared<const Checkpoint>(*std::move(piece));
      continue;
    }
    part.headers = std::make_shared<const Checkpoint>(open_with_weights(fs, save, part));
    // Joining need not open them all.
    if (need == Need::kResume && !part.pieces.empty()) check_piece_headers(fs, save, part);
    if (!main || part.is_main) main = part.headers;
  }
  if (need == Need::kResume) check_state_headers(fs, save);
  settle(entry, State::kComplete, "");
  return OpenedSave{std::move(save), std::move(main)};
}

/// A file that grows while it is read gives an error that is neither damage nor a refusal.
bool has_changed_since_listing(FileSystem& fs, const Entry& entry) {
  const auto info = fs.stat(entry.path);
  return info && !info->is_directory && entry.time > 0 && info->modified > entry.time;
}

std::optional<OpenedSave> open_and_settle(FileSystem& fs, Entry& entry, Need need) {
  try {
    return open_all_headers(fs, entry, need);
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
    settle(entry, State::kIncomplete, error.what());
  } catch (const DamagedError& error) {
    settle(entry, State::kIncomplete, error.what());
  } catch (const Error& error) {
    if (has_changed_since_listing(fs, entry)) {
      mark_unfinished(entry, "it is being written");
    } else {
      settle(entry, State::kUnreadable, error.what());
    }
  }
  return std::nullopt;
}

/// The files that a resume needs, without their numbers, as a training may be resumed with fewer ranks.
std::set<std::string> kinds_of_file(const Save& save) {
  std::set<std::string> kinds;
  for (const SaveFile& file : save.files) {
    const bool is_of_part = file.kind == FileKind::kModel && !file.part.empty();
    const bool is_state = file.kind == FileKind::kState && has_checkpoint_extension(file.name);
    if ((is_of_part || is_state) && file.read_through.empty()) kinds.insert(without_numbers(file.name));
  }
  return kinds;
}

/// Of those that do not say themselves how many there should be.
std::ptrdiff_t count_of_pieces(const Save& save) {
  return std::ranges::count_if(save.files, [](const SaveFile& file) {
    const auto piece = file.kind == FileKind::kModel && file.read_through.empty() ? as_piece(file.name) : std::nullopt;
    // Those of Hugging Face's writer count the files of one rank, but not the ranks.
    return piece ? !piece->count && !piece->is_never_whole : as_rank_file(file.name).has_value();
  });
}

/// What `newest` lacks that all of `before` have. Empty if nothing, or if it has other files in their place.
std::string missing_from_newest(const Save& newest, const std::vector<Save>& before) {
  const std::set<std::string> has = kinds_of_file(newest);
  std::set<std::string> usual = kinds_of_file(before[0]);
  // What only one has was put there later, as an export is.
  for (const Save& other : before) {
    std::erase_if(usual, [kinds = kinds_of_file(other)](const std::string& kind) { return !kinds.contains(kind); });
  }
  if (!std::ranges::includes(kinds_of_file(before[0]), has)) return "";
  for (const std::string& kind : usual) {
    if (!has.contains(kind)) return quote(kind);
  }
  return count_of_pieces(newest) < count_of_pieces(before[0]) ? "those of some ranks" : "";
}

}  // namespace

Save survey(FileSystem& fs, const Entry& entry) { return survey(fs, entry.path, entry.companions); }

bool check(FileSystem& fs, Entry& entry, Need need) {
  const bool has_state_to_check = need == Need::kResume && entry.state == State::kComplete && !entry.state_is_checked;
  if (entry.state == State::kUnchecked || has_state_to_check) open_and_settle(fs, entry, need);
  if (need == Need::kResume) entry.state_is_checked = true;
  return entry.usable();
}

Examination examine(const Entry& entry, const Context& context, const std::string& part) {
  try {
    return examine(only_part(survey(*context.fs, entry), part), context);
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
    return {.damage = {error.what()}};
  } catch (const DamagedError& error) {
    return {.damage = {error.what()}};
  }
}

void mark_findings(Entry& entry, const Examination& found) {
  if (found.weights_have_nan) entry.finite = false;
  if (!found.damage.empty() || !found.empty.empty()) {
    entry.state = State::kIncomplete;
    entry.problem = found.damage.empty() ? found.empty[0] : found.damage[0];
  } else if (!found.unreadable.empty()) {
    entry.problem = found.unreadable[0];
  } else if (!found.not_finite.empty()) {
    entry.problem = found.not_finite[0];
  }
}

std::optional<Checkpoint> open_entry(FileSystem& fs, Entry& entry) {
  const std::optional<OpenedSave> opened = open_and_settle(fs, entry, Need::kModel);
  return opened && opened->main ? std::optional(*opened->main) : std::nullopt;
}

std::optional<Save> open_all_of_entry(FileSystem& fs, Entry& entry) {
  std::optional<OpenedSave> opened = open_and_settle(fs, entry, Need::kModel);
  return opened ? std::optional(std::move(opened->save)) : std::nullopt;
}

void mark_unfinished(Entry& entry, std::string_view why) {
  if (entry.usable()) entry.unfinished = true;
  settle(entry, State::kIncomplete, text("{}: {}", entry.path, why));
}

void mark_unfinished_newest(FileSystem& fs, Listing& listing) {
  std::vector<Entry*> last;
  for (auto entry = listing.entries.rbegin(); entry != listing.entries.rend() && last.size() < 3; ++entry) {
    if (entry->usable() && !is_alias(entry->name)) last.push_back(&*entry);
  }
  if (last.size() < 2 || !last[0]->marker.empty()) return;
  if (!fs.is_directory(last[1]->path) && last[1]->companions.empty()) return;
  try {
    std::vector<Save> before;
    for (const Entry* entry : std::span(last).subspan(1)) {
      Save save = survey(fs, *entry);
      if (save.inner_run.empty()) before.push_back(std::move(save));
    }
    const std::string missing = before.empty() ? "" : missing_from_newest(survey(fs, *last[0]), before);
    if (!missing.empty())
      mark_unfinished(*last[0], text("it lacks files that {} has, such as {}", last[1]->name, missing));
  } catch (const IoError& error) {
    // The trainer has just pruned one of them.
    if (error.code() != ENOENT) throw;
  }
}

}  // namespace tensorkeep
