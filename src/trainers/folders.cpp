#include <set>

#include "core/pattern.h"
#include "formats/format.h"
#include "formats/locate.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/layouts.h"
#include "trainers/series.h"

namespace tensorkeep {
namespace {

/// The checkpoint files in a folder and just below it, as paths within it.
std::vector<std::string> parts_of(FileSystem& fs, const std::string& folder, bool descend = true) {
  // SpeechBrain gives these the extension of a checkpoint, but they are text.
  static const Pattern kText(R"((brain|counter|epoch_counter|dataloader-\w+)\.ckpt$)");
  std::vector<std::string> parts;
  for (const std::string& name : fs.list(folder)) {
    if (name.starts_with('.') || kText.match(name)) continue;
    if (has_checkpoint_extension(name) || name.ends_with(".index")) {
      parts.push_back(name);
    } else if (descend && !contains(name, ".") && fs.is_directory(join_path(folder, name))) {
      for (const std::string& part : parts_of(fs, join_path(folder, name), false))
        parts.push_back(join_path(name, part));
    }
  }
  return parts;
}

/// Megatron's "model_optim_rng.pt" has both.
bool is_weights_part(const std::string& part) {
  const std::string name = base_name(part);
  return !is_training_state(name) || name.starts_with("model_");
}

/// Without numbers, as a training may be resumed with fewer ranks.
std::set<std::string> kinds_of_part(FileSystem& fs, const std::string& folder) {
  std::set<std::string> kinds;
  for (std::string part : parts_of(fs, folder)) {
    std::erase_if(part, [](char c) { return c >= '0' && c <= '9'; });
    kinds.insert(std::move(part));
  }
  return kinds;
}

/// DeepSpeed and Megatron write the latest's name or number into a file once all ranks have saved it.
bool follow_tracker(FileSystem& fs, Listing& listing) {
  for (const char* tracker : {"latest", "latest_checkpointed_iteration.txt"}) {
    const std::string path = join_path(listing.folder, tracker);
    const auto info = fs.stat(path);
    if (!info || info->is_directory || info->size > 256) continue;
    const std::string latest(trim(fs.read(path)));
    const auto named = std::ranges::find_if(
        listing.entries, [&](const Entry& entry) { return entry.name == latest || entry.step == parse_int(latest); });
    if (named == listing.entries.end()) continue;
    mark_leftovers({named + 1, listing.entries.end()}, text("later than the one that {} names", quote(tracker)),
                   listing);
    return true;
  }
  return false;
}

}  // namespace

bool holds_weights(FileSystem& fs, const std::string& folder) {
  return find_main_file(fs, folder) || is_orbax_step(fs, folder) ||
         std::ranges::any_of(parts_of(fs, folder), is_weights_part);
}

bool is_orbax_step(FileSystem& fs, const std::string& path) {
  return fs.exists(join_path(path, "_CHECKPOINT_METADATA"));
}

Checkpoint open_parts(FileSystem& fs, const std::string& folder) {
  // "3/" or "model_3/" may as well be a whole training, which pruning must not take for one save.
  static const Pattern kSaveFolder(R"((?i)checkpoint|ckpt|step|epoch|iter|snapshot)");
  static const Pattern kSaveFile(R"((?i)(checkpoint|ckpt|step|epoch|iter|snapshot|model)s?[=_.-]?\d+(?![\d-]*of-))");
  std::set<std::string> files;
  for (const std::string& part : parts_of(fs, folder)) {
    if (!is_weights_part(part)) continue;
    if (!kSaveFolder.search(base_name(folder)) || is_alias(part) || kSaveFile.search(base_name(part)))
      damaged("{}: it looks like a run of its own, not one checkpoint", folder);
    const std::string path = join_path(folder, part);
    // Shards are whole only with their index, which is written last.
    const auto file = find_main_file(fs, contains(base_name(part), "-of-") ? folder_of(path) : path);
    if (!file) damaged("{}: the index of its shards is missing", path);
    files.insert(*file);
  }
  Checkpoint all{.description = "folder of several files", .path = folder};
  for (const std::string& file : files) {
    for (Tensor& tensor : read_file(fs, file).tensors) {
      tensor.name = join_path(file.substr(join_path(folder, "").size()), tensor.name);
      all.tensors.push_back(std::move(tensor));
    }
  }
  if (all.tensors.empty()) damaged("{}: its weights are missing", folder);
  return all;
}

void mark_unfinished_folders(FileSystem& fs, Listing& listing) {
  if (follow_tracker(fs, listing) || listing.entries.size() < 2) return;
  Entry& newest = listing.entries.back();
  const Entry& previous = *(listing.entries.end() - 2);
  const std::set<std::string> has = kinds_of_part(fs, newest.path);
  const std::set<std::string> usual = kinds_of_part(fs, previous.path);
  if (has.size() == usual.size() || !std::ranges::includes(usual, has) || !newest.usable()) return;
  std::vector<std::string> missing;
  std::ranges::set_difference(usual, has, std::back_inserter(missing));
  newest.state = State::kIncomplete;
  newest.problem = text("{}: it lacks files that {} has, such as {}", newest.path, previous.name, quote(missing[0]));
}

}  // namespace tensorkeep
