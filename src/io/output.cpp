#include "io/output.h"

#include <set>
#include <unordered_set>

#include "io/paths.h"
#include "io/replace_in_turn.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

[[noreturn]] void exists_already(const std::string& path) {
  fail("{}: exists already\n  hint: choose another name, or replace it with --force", path);
}

std::vector<std::string> superseded_files(const OutputPlan& plan, FileSystem& fs) {
  std::unordered_set<std::string> taken;
  for (const PlannedFile& file : plan.files) taken.insert(join_path(folder_of(file.path), base_name(file.path)));
  auto outputs = plan.inner;
  outputs.emplace_back(plan.files.back().path, plan.supersedes);
  std::vector<std::string> paths;
  for (const auto& [main_file, supersedes] : outputs) {
    if (!supersedes) continue;
    for (const std::string& name : fs.list(folder_of(main_file))) {
      const std::string path = join_path(folder_of(main_file), name);
      if (supersedes(name) && taken.insert(path).second) paths.push_back(path);
    }
  }
  return paths;
}

/// All that writing it may replace. The main file comes last.
std::vector<std::string> paths_at_stake(const OutputPlan& plan, std::vector<std::string> superseded) {
  for (const PlannedFile& file : plan.files) superseded.push_back(file.path);
  return superseded;
}

/// What interrupted replacements of this output have left in `top`.
std::vector<Aside> earlier_asides(const OutputPlan& plan, const std::string& top, FileSystem& fs) {
  if (plan.files.size() == 1 && !plan.supersedes) return {};
  std::vector<Aside> asides = asides_among(top, fs.list(top));
  std::erase_if(asides, [&](const Aside& aside) {
    return aside.main_file != base_name(plan.files.back().path) &&
           !(plan.supersedes && plan.supersedes(aside.main_file));
  });
  return asides;
}

/// The deepest folder that all the files lie in or below.
std::string folder_of_all(const OutputPlan& plan) {
  std::string top = folder_of(without_dots(plan.files.back().path));
  for (const PlannedFile& file : plan.files) {
    while (top != folder_of(top) && !without_dots(file.path).starts_with(top + "/")) top = folder_of(top);
  }
  return top;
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
  NewFolders(FileSystem& fs, const OutputPlan& plan) : fs_(fs) {
    for (const PlannedFile& file : plan.files) {
      if (is_url(file.path)) continue;
      for (std::string folder = folder_of(file.path); folder != folder_of(folder) && !fs.exists(folder);
           folder = folder_of(folder)) {
        folders_.insert(folder);
      }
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
  /// A folder comes after those inside it.
  std::set<std::string, std::greater<>> folders_;
};

std::vector<StagedFile> stage(const OutputPlan& plan, const Context& context) {
  std::vector<StagedFile> staged;
  std::uint64_t before = 0;
  for (const PlannedFile& planned : plan.files) {
    Layout layout = planned.layout();
    std::unique_ptr<OutputFile> file = context.fs->create(planned.path, layout.size());
    layout.write_to(*file,
                    [&](std::uint64_t done) { context.progress(std::min(before + done, plan.bytes), plan.bytes); });
    file->flush();
    before += layout.size();
    staged.push_back({planned.path, std::move(layout), std::move(file)});
  }
  context.progress(plan.bytes, plan.bytes);
  return staged;
}

void replace_several(const Replacement& replacement, FileSystem& fs) {
  std::vector<OutputFile*> files;
  files.reserve(replacement.files.size());
  for (const StagedFile& staged : replacement.files) files.push_back(staged.file.get());
  if (!fs.commit_together(replacement.folder, files, replacement.obsolete)) replace_in_turn(fs, replacement);
}

}  // namespace

void OutputPlan::prepend(OutputPlan other) {
  bytes += other.bytes;
  inner.insert(inner.end(), other.inner.begin(), other.inner.end());
  old_main_files.insert(old_main_files.end(), other.old_main_files.begin(), other.old_main_files.end());
  inner.emplace_back(other.files.back().path, std::move(other.supersedes));
  files.insert(files.begin(), other.files.begin(), other.files.end());
}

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

std::vector<std::string> require_writable(const OutputPlan& plan, const Overwrite& overwrite, FileSystem& fs) {
  refuse_unexpanded_home(plan.files.back().path, fs);
  std::vector<std::string> superseded = superseded_files(plan, fs);
  check_replaceable(paths_at_stake(plan, superseded), overwrite, fs);
  return superseded;
}

void write_output(const OutputPlan& plan, const Overwrite& overwrite, const Context& context) {
  FileSystem& fs = *context.fs;
  refuse_unexpanded_home(plan.files.back().path, fs);
  const std::string top = folder_of_all(plan);
  std::set<std::string> folders{top};
  for (const PlannedFile& file : plan.files) folders.insert(folder_of(file.path));
  for (const std::string& folder : folders) fs.clear_partial_outputs(folder);
  const std::vector<std::string> superseded = superseded_files(plan, fs);
  const std::vector<std::string> paths = paths_at_stake(plan, superseded);
  const bool replacing = !overwrite.is_new_folder && check_replaceable(paths, overwrite, fs) > 0;
  const std::vector<Aside> asides = overwrite.is_new_folder ? std::vector<Aside>() : earlier_asides(plan, top, fs);

  NewFolders new_folders(fs, plan);
  std::vector<StagedFile> staged;
  try {
    staged = stage(plan, context);
  } catch (...) {
    new_folders.undo();
    throw;
  }
  if (replacing && paths.size() > 1) {
    Replacement replacement{top, std::move(staged), plan.old_main_files, superseded};
    replacement.main_files.push_back(paths.back());
    for (const auto& output : plan.inner) replacement.main_files.push_back(output.first);
    replacement.is_set_aside = std::ranges::any_of(asides, [&](const Aside& aside) { return is_in_force(fs, aside); });
    replace_several(replacement, fs);
  } else {
    for (const StagedFile& one : staged) {
      if (!one.file->commit(overwrite.allowed)) exists_already(one.path);
    }
  }
  for (const Aside& aside : asides) discard(fs, aside);
}

}  // namespace tensorkeep
