#include "tensorkeep/tasks/open.h"

#include <cerrno>

#include "formats/format.h"
#include "formats/locate.h"
#include "io/paths.h"
#include "runs/list.h"
#include "store/ledger.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/runs/choose.h"
#include "trainers/trainers.h"

namespace tensorkeep {
namespace {

std::string newest_in(const std::string& folder, const Context& context) {
  FileSystem& fs = *context.fs;
  Listing listing = list_run(fs, folder, {}, Detail::kCheckpoints);
  for (const std::string& note : listing.notes) context.note(note);
  const std::vector<Entry> newest = choose_last(listing, 1, context);
  if (!newest.empty()) {
    if (listing.entries.size() > 1)
      context.note(text("opening {}, the newest checkpoint of {}", printable(newest[0].name), folder));
    return newest[0].path;
  }
  for (auto entry = listing.entries.rbegin(); entry != listing.entries.rend(); ++entry) {
    if (entry->state == State::kIncomplete) throw DamagedError(entry->problem);
  }
  if (const auto sole = listing.entries.empty() ? find_model_among_parts(fs, folder) : std::nullopt) return *sole;
  std::vector<std::string> names = fs.list(folder);
  std::erase_if(names, [](const std::string& name) { return !has_checkpoint_extension(name); });
  if (names.size() > 1) fail("{}: it is not clear which file is meant: {}", folder, some_of(names, 5));
  fail("{}: the folder holds no checkpoint", folder);
}

}  // namespace

Checkpoint open_all_parts(Entry entry, const Context& context) {
  if (find_checkpoint(*context.fs, entry.path) || is_own_run(*context.fs, folder_of(entry.path)) ||
      context.fs->exists(join_path(entry.path, "_CHECKPOINT_METADATA")))
    return open(entry.path, context);
  auto parts = open_entry(*context.fs, entry);
  if (!parts) throw DamagedError(entry.problem);
  return *std::move(parts);
}

bool has_model_and_run(const std::string& path, const Context& context) {
  FileSystem& fs = *context.fs;
  const auto file = fs.is_directory(path) && !is_own_run(fs, path) ? find_main_file(fs, path) : std::nullopt;
  if (!file) return false;
  try {
    return std::ranges::any_of(list_run(fs, path, {}, Detail::kCheckpoints).entries, [&](const Entry& entry) {
      return entry.usable() && find_main_file(fs, entry.path) != file;
    });
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    // What else lies in a model's folder need not make sense as a run.
    return false;
  }
}

bool is_run(const std::string& path, const Context& context) {
  FileSystem& fs = *context.fs;
  if (!fs.is_directory(path)) return false;
  return is_own_run(fs, path) ||
         (!find_main_file(fs, path) && !list_run(fs, path, {}, Detail::kCheckpoints).entries.empty());
}

Checkpoint open(const std::string& path, const Context& context) {
  FileSystem& fs = *context.fs;
  std::optional<std::string> file = is_own_run(fs, path) ? std::nullopt : find_main_file(fs, path);
  // TensorFlow's state file stands for its folder.
  if (file && base_name(path) == "checkpoint" && fs.is_file(path) &&
      fs.stat(path).value_or(FileInfo()).size < (1 << 20) && contains(fs.read(path), "model_checkpoint_path")) {
    return open(folder_of(path), context);
  }
  if (file && context.on_note && has_model_and_run(path, context))
    context.note(text("opening {}, not one of the checkpoints beside it", *file));
  if (!file && fs.is_directory(path)) {
    if (fs.exists(join_path(path, "_CHECKPOINT_METADATA")))
      fail("{}: this is an Orbax checkpoint, which cannot be read", path);
    const std::string newest = newest_in(path, context);
    file = find_model_among_parts(fs, newest);
    if (!file && fs.exists(join_path(newest, "_CHECKPOINT_METADATA"))) return open(newest, context);
    if (!file) damaged("{}: its files are missing", newest);
  }
  if (!file) throw IoError(text("{}: there is no such file, folder or TensorFlow prefix", path), ENOENT);
  Checkpoint checkpoint = read_file(fs, *file);
  for (const std::string& warning : checkpoint.warnings) context.note(text("{}: {}", checkpoint.path, warning));
  return checkpoint;
}

}  // namespace tensorkeep
