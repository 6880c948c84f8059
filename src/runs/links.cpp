#include "runs/links.h"

#include <cerrno>
#include <filesystem>

#include "io/paths.h"
#include "store/ledger.h"
#include "tensorkeep/core/error.h"

namespace tensorkeep {
namespace {

constexpr int kDeepestLink = 5;
/// A subfolder with more names than this is a data set.
constexpr std::size_t kMostNamesSearched = 20'000;

bool is_out_of_reach(const IoError& error) {
  return error.code() == EACCES || error.code() == EPERM || error.code() == ELOOP;
}

std::vector<std::string> list_if_allowed(FileSystem& fs, const std::string& folder) {
  try {
    return fs.list(folder);
  } catch (const IoError& error) {
    if (!is_out_of_reach(error)) throw;
    return {};
  }
}

std::optional<FileInfo> stat_if_allowed(FileSystem& fs, const std::string& path) {
  try {
    return fs.stat(path);
  } catch (const IoError& error) {
    if (!is_out_of_reach(error)) throw;
    return std::nullopt;
  }
}

/// A file that has not changed has a name in each of many steps, and a link to it needs only the one that it names.
bool leads_to_other_name(const std::string& link, const std::string& path) {
  std::error_code link_error;
  std::error_code path_error;
  const std::filesystem::path target = std::filesystem::canonical(link, link_error);
  const std::filesystem::path own = std::filesystem::canonical(path, path_error);
  return !link_error && !path_error && std::filesystem::is_regular_file(own, path_error) &&
         target.parent_path() != own.parent_path();
}

}  // namespace

Links::Links(FileSystem& fs, const std::string& folder, const Listing& listing, Reach reach)
    : fs_(fs), run_folder_(listing.folder), reach_(reach) {
  if (is_url(folder)) return;
  for (const Entry& entry : listing.entries) {
    saves_[entry.path] = entry.name;
    for (const std::string& name : entry.companions) saves_[join_path(run_folder_, name)] = entry.name;
  }
  collect(folder, "", 0);
  if (reach != Reach::kEverywhere) return;
  // "best" may lie beside the run, or beside "checkpoints" in the run above.
  const std::string name = base_name(folder);
  collect(name == "." || name == ".." ? join_path(folder, "..") : folder_of(folder), "", kDeepestLink);
}

void Links::collect(const std::string& folder, const std::string& save, int depth) {
  const std::vector<std::string> names = list_if_allowed(fs_, folder);
  if (depth > 0 && folder != run_folder_ && names.size() > kMostNamesSearched) return;
  for (const std::string& name : names) {
    const std::string path = join_path(folder, name);
    const auto own = saves_.find(path);
    if (name == kJournalFolder || name == ".git" || (own != saves_.end() && reach_ == Reach::kBesideSaves)) continue;
    const std::string& owner = own == saves_.end() ? save : own->second;
    const auto info = stat_if_allowed(fs_, path);
    if (!info) {
      note_dangling_link(path);
      continue;
    }
    if (info->is_link) links_.emplace(info->identity, Link{path, owner});
    const bool leads_to_saves = (run_folder_ + "/").starts_with(path + "/");
    if (info->is_directory && depth < kDeepestLink && (!info->is_link || leads_to_saves))
      collect(path, owner, depth + 1);
  }
}

void Links::note_dangling_link(const std::string& path) {
  std::error_code error;
  for (const auto& component : std::filesystem::read_symlink(path, error)) dangling_.emplace(component.string(), path);
}

std::optional<std::string> Links::link_to(const Entry& entry) const {
  if (dangling_.contains(entry.name)) return dangling_.at(entry.name);
  if (links_.empty()) return std::nullopt;
  if (auto link = link_into(entry.path, entry.name, 0)) return link;
  for (const std::string& name : entry.companions) {
    if (auto link = link_into(join_path(run_folder_, name), entry.name, 0)) return link;
  }
  return std::nullopt;
}

std::optional<std::string> Links::link_into(const std::string& path, const std::string& save, int depth) const {
  const auto info = stat_if_allowed(fs_, path);
  if (!info) return std::nullopt;
  const auto [first, last] = links_.equal_range(info->identity);
  for (auto found = first; found != last; ++found) {
    const Link& link = found->second;
    // Saves that each link to one shared tokenizer do not need each other.
    const bool share_a_target = info->is_link && !link.save.empty();
    if (link.save != save && !share_a_target && !leads_to_other_name(link.path, path)) return link.path;
  }
  if (!info->is_directory || info->is_link || depth == kDeepestLink) return std::nullopt;
  for (const std::string& name : list_if_allowed(fs_, path)) {
    if (auto link = link_into(join_path(path, name), save, depth + 1)) return link;
  }
  return std::nullopt;
}

}  // namespace tensorkeep
