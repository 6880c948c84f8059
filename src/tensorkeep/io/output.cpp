#include "tensorkeep/io/output.h"

#include <unordered_set>

#include "tensorkeep/core/text.h"
#include "tensorkeep/io/paths.h"

namespace tensorkeep {
namespace {

[[noreturn]] void exists_already(const std::string& path) {
  fail("{}: exists already\n  hint: choose another name, or replace it with --force", path);
}

std::vector<std::string> superseded_files(const OutputPlan& plan, FileSystem& fs) {
  std::vector<std::string> paths;
  if (!plan.supersedes) return paths;
  std::unordered_set<std::string> planned;
  for (const PlannedFile& file : plan.files) planned.insert(base_name(file.path));
  const std::string folder = folder_of(plan.files.back().path);
  for (const std::string& name : fs.list(folder)) {
    if (!planned.contains(name) && plan.supersedes(name)) paths.push_back(join_path(folder, name));
  }
  return paths;
}

/// Throws unless all of `paths` may be replaced. Returns how many exist.
std::size_t check_replaceable(const std::vector<std::string>& paths, const Overwrite& overwrite, FileSystem& fs) {
  std::unordered_set<std::string> inputs;
  for (const std::string& input : overwrite.inputs) {
    if (const auto found = fs.stat(input)) inputs.insert(found->identity);
  }
  std::size_t existing = 0;
  for (const std::string& path : paths) {
    const auto found = fs.stat(path);
    if (!found) continue;
    if (found->is_directory) fail("{}: is a folder", path);
    if (inputs.contains(found->identity)) fail("{}: is one of the inputs\n  hint: write to another name", path);
    if (!overwrite.allowed) exists_already(path);
    ++existing;
  }
  return existing;
}

/// Removes the folders that a failed output made, unless something else has come into them.
class NewFolders {
 public:
  NewFolders(FileSystem& fs, const std::string& path) : fs_(fs) {
    for (std::string folder = folder_of(path); !is_url(path) && folder != folder_of(folder) && !fs.exists(folder);
         folder = folder_of(folder)) {
      folders_.push_back(folder);
    }
  }

  void undo() noexcept try {
    for (const std::string& folder : folders_) {
      if (fs_.list(folder).empty()) fs_.remove(folder);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error is the one to report.
  }

 private:
  FileSystem& fs_;
  std::vector<std::string> folders_;
};

std::vector<std::unique_ptr<OutputFile>> stage(const OutputPlan& plan, const Context& context) {
  std::vector<std::unique_ptr<OutputFile>> staged;
  std::uint64_t before = 0;
  for (const PlannedFile& file : plan.files) {
    const Layout layout = file.layout();
    staged.push_back(context.fs->create(file.path, layout.size()));
    layout.write_to(*staged.back(),
                    [&](std::uint64_t done) { context.progress(std::min(before + done, plan.bytes), plan.bytes); });
    staged.back()->flush();
    before += layout.size();
  }
  context.progress(plan.bytes, plan.bytes);
  return staged;
}

}  // namespace

void OutputPlan::add(std::string path, Layout layout) {
  bytes += layout.size();
  add_later(std::move(path), [layout = std::move(layout)] { return layout; });
}

void refuse_unexpanded_home(const std::string& path, FileSystem& fs) {
  const std::size_t at = ("/" + path + "/").find("/~/");
  if (at != std::string::npos && !fs.exists(path.substr(0, at + 1)))
    fail("{}: this would make a folder named \"~\"\n  hint: spell out the home folder, which only a shell does for you",
         path);
}

void write_output(const OutputPlan& plan, const Overwrite& overwrite, const Context& context) {
  FileSystem& fs = *context.fs;
  refuse_unexpanded_home(plan.files.back().path, fs);
  const std::vector<std::string> superseded = superseded_files(plan, fs);
  std::vector<std::string> paths = superseded;
  for (const PlannedFile& file : plan.files) paths.push_back(file.path);
  const bool replacing = check_replaceable(paths, overwrite, fs) > 0;

  NewFolders new_folders(fs, paths.back());
  std::vector<std::unique_ptr<OutputFile>> staged;
  try {
    staged = stage(plan, context);
  } catch (...) {
    new_folders.undo();
    throw;
  }
  // An old index must never meet new shards: a crash in between would leave a mixture that opens.
  if (replacing && staged.size() > 1) {
    fs.remove(paths.back());
    fs.flush_removals(folder_of(paths.back()));
  }
  for (std::size_t i = 0; i < staged.size(); ++i) {
    if (!staged[i]->commit(overwrite.allowed)) exists_already(plan.files[i].path);
  }
  for (const std::string& path : superseded) fs.remove(path);
  if (!superseded.empty()) fs.flush_removals(folder_of(paths.back()));
}

}  // namespace tensorkeep
