#include "tensorkeep/tasks/save.h"

#include "formats/locate.h"
#include "formats/tf/checkpoint.h"
#include "io/paths.h"
#include "tasks/model_folder.h"
#include "tasks/output_format.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A folder must open as what was written into it.
void require_no_rival(const OutputPlan& plan, const std::string& folder, FileSystem& fs) {
  const std::string& written = plan.files.back().path;
  for (const std::string& name : files_preferred_to(fs, folder, base_name(written))) {
    if (plan.supersedes && plan.supersedes(name)) continue;
    fail(
        "{}: it holds {}, which would be opened instead of the new {}\n  hint: remove that file, choose another "
        "folder, or give the new file's own path",
        folder, name, base_name(written));
  }
}

}  // namespace

std::string save(Checkpoint checkpoint, const std::string& path, const SaveOptions& options, const Context& context) {
  if (path.empty()) fail("the output's name is empty");
  if (path == "-") fail("a checkpoint cannot be written to standard output\n  hint: name a file");
  FileSystem& fs = *context.fs;
  const Format& format = writable_format(output_format(checkpoint, path, options));
  const auto source_folder =
      format.name == "safetensors" || format.name == "torch" ? model_folder(checkpoint, fs) : std::nullopt;
  const bool always_folder = format.extensions.empty() && extension_of(path) != ".json";
  const bool to_folder =
      always_folder || path.ends_with('/') || fs.is_directory(path) || (source_folder && !names_a_file(path));
  std::string name(format.default_file);
  if (source_folder && (format.name == checkpoint.format || base_name(checkpoint.path).starts_with("adapter"))) {
    name = base_name(checkpoint.path).substr(0, base_name(checkpoint.path).find('.')) + extension_of(name);
  }
  const std::string main = to_folder ? join_path(path, name) : path;

  // Notes wait until it is written: a refusal should not follow news of what was left out.
  std::vector<std::string> notes;
  const Observer later{.on_note = [&](const std::string& note) { notes.push_back(note); }};
  if (source_folder && format.name == "safetensors" && checkpoint.format == "safetensors") name_framework(checkpoint);
  OutputPlan plan = plan_checkpoint(checkpoint, format, main, options, later);
  const std::string written = plan.files.back().path;
  if (to_folder) require_no_rival(plan, path, fs);
  const auto copied = to_folder && source_folder ? add_companions(checkpoint, *source_folder, path, plan, fs)
                                                 : std::vector<std::string>();
  write_output(plan, {options.force, options.in_place ? std::vector<std::string>() : checkpoint.files}, context);
  for (const std::string& note : notes) context.note(note);
  if (!copied.empty()) context.note(text("copied {}", some_of(copied, 5)));
  return format.name == "tf" ? tf::prefix_of(written).value_or(written) : written;
}

}  // namespace tensorkeep
