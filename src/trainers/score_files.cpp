#include "trainers/score_files.h"

#include <cctype>

#include "containers/json.h"
#include "conventions/file_names.h"
#include "conventions/metrics.h"
#include "conventions/save_names.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/stored_values.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kLongestScoreFile = 1 << 20;

std::optional<std::string> read_if_small(FileSystem& fs, const std::string& path) {
  const auto info = fs.stat(path);
  if (!info || info->is_directory || info->size > kLongestScoreFile) return std::nullopt;
  return fs.read_if_present(path);
}

void take_json_scores(const std::string& content, Entry& entry) {
  try {
    const Value json = parse_json(content);
    if (!json.is(Value::Kind::kMap)) return;
    for (const Value& map : {json, json["metrics"]}) {
      for (const auto& [key, value] : entries_if_map(map)) {
        if (value.is_number() && names_own_score(key.str())) entry.metrics.emplace(key.str(), value.number());
      }
    }
  } catch (const DamagedError&) {  // NOLINT(bugprone-empty-catch): it may be JSON Lines, or half written.
  }
}

/// Only lines such as "cv_loss: 0.25" that are not indented.
void take_yaml_scores(const std::string& content, Entry& entry) {
  for (const std::string_view line : split(content, '\n')) {
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos || line.starts_with(' ')) continue;
    const auto score = parse_double(trim(line.substr(colon + 1)));
    const std::string name(line.substr(0, colon));
    // The file may hold the whole configuration too, with settings such as "ctc_loss: 0.3".
    if (score && names_own_score(name) && is_held_out(name)) entry.metrics.emplace(name, *score);
  }
}

/// "epoch_2.pt" is in "runs/a/epoch_2.pt", but "epoch_2" is not in "epoch_20".
bool mentions_name(std::string_view content, std::string_view name) {
  const auto is_in_word = [&](std::size_t at) {
    return at < content.size() && (std::isalnum(static_cast<unsigned char>(content[at])) || content[at] == '_');
  };
  for (std::size_t at = content.find(name); at != std::string_view::npos; at = content.find(name, at + 1)) {
    if ((at == 0 || !is_in_word(at - 1)) && !is_in_word(at + name.size())) return true;
  }
  return false;
}

}  // namespace

void take_scores_from_side_file(FileSystem& fs, Entry& entry) {
  std::vector<std::string> paths;
  if (has_checkpoint_extension(entry.name) && !fs.is_directory(entry.path)) {
    const std::string stem = entry.path.substr(0, entry.path.size() - extension_of(entry.path).size());
    paths = {stem + ".json", stem + ".yaml"};
  } else {
    for (const std::string& name : fs.list(entry.path)) {
      if (names_score_file(name)) paths.push_back(join_path(entry.path, name));
    }
  }
  for (const std::string& path : paths) {
    const auto content = read_if_small(fs, path);
    if (content && path.ends_with(".json")) take_json_scores(*content, entry);
    if (content && !path.ends_with(".json")) take_yaml_scores(*content, entry);
  }
}

void follow_pointers_to_best(FileSystem& fs, Listing& listing) {
  for (const std::string& file : fs.list(listing.folder)) {
    if (!is_best_alias(file) || has_checkpoint_extension(file)) continue;
    const std::string content = read_if_small(fs, join_path(listing.folder, file)).value_or("");
    std::vector<Entry*> named;
    for (Entry& entry : listing.entries) {
      if (entry.usable() && mentions_name(content, entry.name)) named.push_back(&entry);
    }
    // A file that names many is a table of scores, or a diary of each new best.
    if (named.size() != 1) continue;
    if (named[0]->spared.empty()) named[0]->spared = text("{} names it", quote(file));
    if (listing.best_copy.empty() && listing.named_best.empty() && names_pointer_to_best(file))
      listing.best_copy = named[0]->name;
  }
}

}  // namespace tensorkeep
