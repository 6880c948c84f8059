#include <cerrno>

#include "core/limits.h"
#include "io/paths.h"
#include "saves/survey.h"
#include "tasks/model_folder.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tasks/run.h"

namespace tensorkeep {

SideFiles read_side_files(const std::string& path, const std::string& name, const Context& context) {
  FileSystem& fs = *context.fs;
  const auto info = fs.stat(path);
  if (!info) throw IoError(text("{}: there is no such file or folder", path), ENOENT);
  std::map<std::string, std::string> sources;
  std::uint64_t bytes = info->is_directory ? 0 : info->size;
  if (info->is_directory) {
    const Save save = survey(fs, path);
    if (!save.inner_run.empty()) fail("{}: holds a run\n  hint: name the side files themselves", path);
    for (const SaveFile& file : save.files) {
      if (!can_be_copied(file)) continue;
      sources[join_path(name, file.name)] = save.path_of(file.name);
      bytes += file.size;
    }
    if (sources.empty()) fail("{}: holds no side files, such as a configuration or a tokenizer", path);
  } else {
    sources[name.empty() ? base_name(path) : name] = path;
  }
  if (bytes > limits::kSideFileBytes)
    fail("{}: side files of {} are over the limit of {}", path, human_size(bytes), human_size(limits::kSideFileBytes));
  SideFiles files;
  for (const auto& [in_step, source] : sources) files[in_step] = read_all(*fs.open(source));
  return files;
}

}  // namespace tensorkeep
