#include "io/replace_in_turn.h"

#include <set>

#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kAsideSuffix = ".tk-previous";
/// An empty file, written once all the others have been copied.
constexpr std::string_view kAsideMarker = ".tk-whole";
/// Above any configuration or tokenizer.
constexpr std::uint64_t kLargestCompared = 64 << 20;

bool is_unchanged(FileSystem& fs, const StagedFile& staged) {
  const std::uint64_t size = staged.layout.size();
  const auto old = size <= kLargestCompared ? fs.stat(staged.path) : std::nullopt;
  return old && old->size == size && read_all(*fs.open(staged.path)) == read_all(*staged.layout.as_source());
}

void remove_durably(FileSystem& fs, const std::vector<std::string>& paths) {
  std::set<std::string> folders;
  for (const std::string& path : paths) {
    fs.remove(path);
    folders.insert(folder_of(path));
  }
  for (const std::string& folder : folders) fs.flush_removals(folder);
}

void copy_file(FileSystem& fs, const std::string& from, const std::string& to) {
  try {
    if (fs.clone(from, to)) return;
  } catch (const IoError&) {  // NOLINT(bugprone-empty-catch): S3 copies no more than 5 GB in one request.
  }
  const Layout layout(fs.open(from));
  const std::unique_ptr<OutputFile> copy = fs.create(to, layout.size());
  layout.write_to(*copy, [](std::uint64_t) {});
  copy->flush();
  copy->commit(true);
}

void set_aside(FileSystem& fs, const Replacement& replacement, const Aside& aside) {
  std::vector<std::string> paths = replacement.obsolete;
  for (const StagedFile& staged : replacement.files) paths.push_back(staged.path);
  const std::size_t start = join_path(replacement.folder, "x").size() - 1;
  discard(fs, aside);
  try {
    for (const std::string& path : paths) {
      if (fs.exists(path)) copy_file(fs, path, join_path(aside.path, without_dots(path).substr(start)));
    }
  } catch (const Error&) {
    fs.remove(aside.path);
    throw;
  }
  fs.write(join_path(aside.path, kAsideMarker), "", true);
}

}  // namespace

std::vector<Aside> asides_among(const std::string& folder, const std::vector<std::string>& names) {
  std::vector<Aside> asides;
  for (const std::string& name : names) {
    if (name.starts_with('.') && name.ends_with(kAsideSuffix))
      asides.push_back({join_path(folder, name), without_suffix(name.substr(1), kAsideSuffix)});
  }
  return asides;
}

bool is_in_force(FileSystem& fs, const Aside& aside) {
  // A mount that cannot rename shows a file before its content.
  const auto main_file = fs.stat(join_path(folder_of(aside.path), aside.main_file));
  return (!main_file || main_file->size == 0) && fs.exists(join_path(aside.path, kAsideMarker));
}

void discard(FileSystem& fs, const Aside& aside) {
  if (!fs.exists(aside.path)) return;
  remove_durably(fs, {join_path(aside.path, kAsideMarker)});
  remove_durably(fs, {aside.path});
}

void replace_in_turn(FileSystem& fs, const Replacement& replacement) {
  std::vector<const StagedFile*> changed;
  for (const StagedFile& staged : replacement.files) {
    if (changed.size() < 2 && !is_unchanged(fs, staged)) changed.push_back(&staged);
  }
  if (changed.size() < 2 && replacement.obsolete.empty()) {
    for (const StagedFile* staged : changed) staged->file->commit(true);
    return;
  }
  const std::string main_file = base_name(replacement.files.back().path);
  const Aside aside{join_path(replacement.folder, text(".{}{}", main_file, kAsideSuffix)), main_file};
  if (!replacement.is_set_aside) set_aside(fs, replacement, aside);
  remove_durably(fs, replacement.main_files);
  remove_durably(fs, replacement.obsolete);
  for (const StagedFile& staged : replacement.files) staged.file->commit(true);
  discard(fs, aside);
}

}  // namespace tensorkeep
