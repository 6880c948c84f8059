// Replaces several files at one stroke, for every program that reads them.
//
//   out/a  ->  .swap/current/a       1. Each name becomes a link through "current", and so stays as it was.
//   out/.swap/current  ->  old       2. "current" is pointed at "new". That is the stroke.
//   out/.swap/old/a, .swap/new/a     3. Each file that "current" leads to takes its link's place.

#include <fcntl.h>

#include <set>

#include "io/local_disk.h"
#include "io/partial_outputs.h"
#include "io/paths.h"

namespace tensorkeep::local {
namespace {

constexpr std::string_view kSwapStem = "tensorkeep-swap";

/// The paths of the files below `top`, from there.
void collect_files(Disk& disk, const std::string& top, const std::string& below, std::set<std::string>& files) {
  for (const std::string& name : names_in(disk, join_path(top, below))) {
    const std::string path = join_path(below, name);
    struct stat status{};
    checked(disk.stat(join_path(top, path), false, status), "look at it", join_path(top, path));
    if (S_ISDIR(status.st_mode)) {
      collect_files(disk, top, path, files);
    } else {
      files.insert(path);
    }
  }
}

/// "../../" for "a/b/c".
std::string way_up_from(std::string_view name) {
  std::string way;
  for (auto depth = std::ranges::count(name, '/'); depth > 0; --depth) way += "../";
  return way;
}

void flush_folders_of(const DiskPtr& disk, const std::string& top, const std::set<std::string>& names) {
  std::set<std::string> folders;
  for (const std::string& name : names) folders.insert(folder_of(join_path(top, name)));
  for (const std::string& folder : folders) flush_folder(disk, folder);
}

/// Makes swaps in one folder take turns, where the file system has locks.
class Turn {
 public:
  Turn(const DiskPtr& disk, const std::string& folder) : folder_(disk, disk->open(folder, O_RDONLY | O_DIRECTORY)) {
    if (folder_.get() >= 0) disk->lock(folder_.get());
  }

 private:
  Descriptor folder_;
};

// NFS may report a failure for a call that it carried out. The names in a swap are ours alone, so a look tells.

bool is_there(Disk& disk, const std::string& path) {
  struct stat status{};
  return !is_absent(disk.stat(path, false, status));
}

void move_into_place(Disk& disk, const std::string& from, const std::string& to) {
  const int renamed = disk.rename(from, to, true);
  if (renamed < 0 && is_there(disk, from)) checked(renamed, "replace", to);
}

/// Whether `path` is a link into the swap.
bool leads_into(Disk& disk, const std::string& path, const std::string& swap_folder) {
  std::string target;
  const int read = disk.readlink(path, target);
  if (!is_absent(read) && read != -EINVAL) checked(read, "look at it", path);
  return contains(target, base_name(swap_folder));
}

void settle(const DiskPtr& disk, const std::string& swap_folder) {
  const std::string folder = folder_of(swap_folder);
  std::set<std::string> names;
  for (const char* side : {"old", "new"}) collect_files(*disk, join_path(swap_folder, side), "", names);
  // The stroke must not be undone by a crash once files have begun to move.
  if (!names.empty()) flush_folder(disk, swap_folder);
  for (const std::string& name : names) {
    const std::string path = join_path(folder, name);
    if (!leads_into(*disk, path, swap_folder)) continue;
    // The file is not moved, but gets one more name, so that its link holds whatever a crash keeps of the rename.
    const std::string moving = join_path(swap_folder, "moving-" + random_token());
    const int linked = disk->link(text("{}/current/{}", swap_folder, name), moving);
    if (!is_absent(linked)) {
      if (linked != -EEXIST) checked(linked, "replace", path);
      move_into_place(*disk, moving, path);
    } else if (leads_into(*disk, path, swap_folder)) {
      // Looked at again, as another machine may have settled the swap meanwhile.
      remove_tree(*disk, path);
    }
  }
  std::erase_if(names, [&](const std::string& name) { return !is_there(*disk, folder_of(join_path(folder, name))); });
  flush_folders_of(disk, folder, names);
  remove_tree(*disk, swap_folder);
}

class Swap {
 public:
  Swap(const DiskPtr& disk, const std::string& folder)
      : disk_(disk), folder_(folder), swap_(temporary_path_for(join_path(folder, kSwapStem))) {}

  const std::string& swap_folder() const { return swap_; }

  /// Changes nothing that a reader sees. Returns false if the links that it needs cannot be made.
  bool prepare(const std::vector<const Output*>& files, const std::vector<std::string>& obsolete) {
    make_folder(disk_, inside("old"));
    if (disk_->symlink("old", inside("current")) < 0) return false;
    for (const Output* file : files) {
      if (!take(file->temporary(), file->path(), "new", new_names_)) return false;
      if (!take_if_present(file->path())) return false;
    }
    if (!std::ranges::all_of(obsolete, [&](const std::string& path) { return take_if_present(path); })) return false;
    flush_folders_of(disk_, inside("old"), old_names_);
    flush_folders_of(disk_, inside("new"), new_names_);
    flush_folder(disk_, swap_);
    return true;
  }

  void carry_out() {
    std::set<std::string> names = old_names_;
    names.insert(new_names_.begin(), new_names_.end());
    for (const std::string& name : names)
      place_link(text("{}{}/current/{}", way_up_from(name), base_name(swap_), name), join_path(folder_, name));
    flush_folders_of(disk_, folder_, names);
    place_link("new", inside("current"));
  }

 private:
  std::string inside(std::string_view name) const { return join_path(swap_, name); }

  bool take_if_present(const std::string& path) {
    struct stat status{};
    const int found = disk_->stat(path, true, status);
    return is_absent(found) || (found == 0 && take(path, path, "old", old_names_));
  }

  /// Gives `file` a second name in one side of the swap, to stand for `path` there.
  bool take(const std::string& file, const std::string& path, std::string_view side, std::set<std::string>& names) {
    const std::string start = without_suffix(join_path(folder_, "x"), "x");
    if (!without_dots(path).starts_with(start)) return false;
    const std::string name = without_dots(path).substr(start.size());
    // From a subfolder that is itself a link, ".." leads elsewhere.
    struct stat status{};
    if (disk_->stat(join_path(folder_of(path), way_up_from(name) + base_name(swap_)), true, status) < 0) return false;
    const std::string second_name = join_path(inside(side), name);
    make_folder(disk_, folder_of(second_name));
    names.insert(name);
    const int linked = disk_->link(file, second_name);
    return linked == 0 || linked == -EEXIST;
  }

  void place_link(const std::string& target, const std::string& path) {
    const std::string made = inside(text("link-{}", ++links_made_));
    if (const int linked = disk_->symlink(target, made); linked != -EEXIST) checked(linked, "replace", path);
    move_into_place(*disk_, made, path);
  }

  const DiskPtr& disk_;
  std::string folder_;
  std::string swap_;
  std::set<std::string> old_names_;
  std::set<std::string> new_names_;
  std::size_t links_made_ = 0;
};

}  // namespace

bool swap_in(const DiskPtr& disk, const std::string& folder, const std::vector<const Output*>& files,
             const std::vector<std::string>& obsolete) {
  const Turn turn(disk, folder);
  Swap swap(disk, folder);
  bool is_possible = false;
  try {
    is_possible = swap.prepare(files, obsolete);
    if (is_possible) swap.carry_out();
  } catch (const IoError&) {
    settle(disk, swap.swap_folder());
    throw;
  }
  settle(disk, swap.swap_folder());
  return is_possible;
}

bool is_swap_name(std::string_view name) { return is_temporary_name(name) && name.substr(1).starts_with(kSwapStem); }

void settle_swap(const DiskPtr& disk, const std::string& swap_folder) {
  const Turn turn(disk, folder_of(swap_folder));
  settle(disk, swap_folder);
}

}  // namespace tensorkeep::local
