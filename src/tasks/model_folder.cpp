#include "tasks/model_folder.h"

#include <set>

#include "containers/json.h"
#include "conventions/configurations.h"
#include "conventions/file_names.h"
#include "conventions/save_names.h"
#include "core/limits.h"
#include "formats/step_names.h"
#include "io/paths.h"
#include "ops/fit.h"
#include "saves/survey.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// The configuration says which dtype to load in, and whether to expect codes, so it must follow the weights.
std::string with_dtype(const std::string& json, const Checkpoint& checkpoint) {
  std::set<DType> dtypes;
  std::set<DType> with_buffers;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (is_float(tensor.dtype)) with_buffers.insert(tensor.dtype);
    if (is_float(tensor.dtype) && tensor.kind != TensorKind::kBuffer) dtypes.insert(tensor.dtype);
  }
  const Value config = parse_json(json);
  bool changed = checkpoint.was_dequantised && remove_quantisation(config);
  // Without the setting, Transformers goes by the first float that it meets, which may be a mask.
  const auto is_set = [&](std::string_view key) { return !config[key].is_null(); };
  if (dtypes.size() == 1 && with_buffers.size() > 1 && is_set("model_type") &&
      std::ranges::none_of(kDtypeSettings, is_set)) {
    config.set(kDtypeSettings[0], name_of(*dtypes.begin()));
    changed = true;
  }
  for (const std::string_view key : kDtypeSettings) {
    if (dtypes.size() != 1 || config[key].is_null() || config[key] == Value(name_of(*dtypes.begin()))) continue;
    config.set(key, name_of(*dtypes.begin()));
    changed = true;
  }
  return changed ? to_json(config, {.indent = 2, .python_floats = true}) + "\n" : json;
}

/// Its name in a folder that holds `part` alone. Nothing if it has no place there.
std::optional<std::string> name_beside_only_part(const Save& save, const SaveFile& file, const Part& part) {
  if (!part.subfolder.empty() && file.name.starts_with(part.subfolder + "/"))
    return file.name.substr(part.subfolder.size() + 1);
  const bool is_of_other_part = !file.part.empty() && file.part != part.name;
  const bool is_whole_save = save.is_folder && save.parts.size() == 1 && part.subfolder.empty();
  if (is_of_other_part || (lists_modules(file.name) && !is_whole_save)) return std::nullopt;
  // The rest of a pipeline is of no use to one of its models.
  const bool is_pipeline = std::ranges::any_of(save.files, lists_modules, &SaveFile::name);
  if (is_pipeline && !part.subfolder.empty()) return std::nullopt;
  return file.name;
}

bool is_of_tokenizer(const SaveFile& file) { return is_tokenizer_file(base_name(file.name)); }

}  // namespace

bool can_be_copied(const SaveFile& file) {
  const bool is_other = file.kind == FileKind::kSide || file.kind == FileKind::kUnknown;
  return is_other && !file.is_closed_folder && !base_name(file.name).starts_with('.');
}

bool is_model_folder(const Save& save) {
  return std::ranges::any_of(save.files, [](const SaveFile& file) { return configures_model(base_name(file.name)); });
}

Save with_side_files(Save save, FileSystem& fs) {
  if (save.is_folder || save.parts.empty() || !main_file_preference(save.parts[0].file)) return save;
  const std::vector<std::string> names = fs.list(save.folder);
  if (std::ranges::none_of(names, configures_model)) return save;
  for (const std::string& name : names) {
    const bool is_side_file = names_side_file(name) && !names_training_record(name) && !contains(name, ".index.");
    if (!is_side_file || save.find_file(name)) continue;
    const auto info = fs.stat(save.path_of(name));
    if (info && !info->is_directory) save.files.push_back({name, FileKind::kSide, {}, "", info->size});
  }
  return save;
}

std::optional<Save> tokenizer_of_run(const Save& save, FileSystem& fs) {
  const bool is_checkpoint =
      save.is_folder && (plain_save_number(base_name(save.folder)) || parse_attempt(base_name(save.folder)));
  if (!is_checkpoint || !is_model_folder(save) || std::ranges::any_of(save.files, is_tokenizer_file, &SaveFile::name))
    return std::nullopt;
  Save run{.path = folder_of(save.folder), .folder = folder_of(save.folder), .is_folder = true};
  for (const std::string& name : fs.list(run.folder)) {
    const bool is_wanted = describes_tokens(name) || name.ends_with("processor_config.json");
    if (const auto info = is_wanted ? fs.stat(run.path_of(name)) : std::nullopt; info && !info->is_directory)
      run.files.push_back({name, FileKind::kSide, {}, "", info->size});
  }
  // A file such as "old.model" may be anything.
  return run.find_file(kTokenizerSettingsFile) ? std::optional(std::move(run)) : std::nullopt;
}

void exclude_output(Save& save, const std::string& output, FileSystem& fs) {
  const auto target = save.is_folder ? fs.stat(output) : std::nullopt;
  if (!target || !target->is_directory) return;
  std::set<std::string> subfolders;
  for (const SaveFile& file : save.files) {
    for (std::string folder = folder_of(file.name); folder != "."; folder = folder_of(folder))
      subfolders.insert(folder);
  }
  for (const std::string& folder : subfolders) {
    if (fs.stat(save.path_of(folder)).value_or(FileInfo()).identity != target->identity) continue;
    const auto is_inside = [&](const Part& part) { return part.file.starts_with(folder + "/"); };
    // Then the output would replace the input, which is refused when it is written.
    if (std::ranges::all_of(save.parts, is_inside)) return;
    std::erase_if(save.parts,
                  [&](const Part& part) { return is_inside(part) && part.reason.evidence != Evidence::kStated; });
    std::erase_if(save.files, [&](const SaveFile& file) { return file.name.starts_with(folder + "/"); });
  }
}

std::vector<std::string> differing_side_files(const Save& first, const Save& second, FileSystem& fs) {
  std::vector<std::string> names;
  for (const SaveFile& file : first.files) {
    const std::string ours = first.path_of(file.name);
    const std::string theirs = second.path_of(file.name);
    if (file.kind != FileKind::kSide || !fs.is_file(ours) || !fs.is_file(theirs)) continue;
    if (!have_same_bytes(*fs.open(ours), *fs.open(theirs))) names.push_back(file.name);
  }
  return names;
}

bool has_tokenizer(const Save& save) { return std::ranges::any_of(save.files, is_of_tokenizer); }

void keep_first_tokenizer(std::vector<Save>& saves) {
  bool has_one = false;
  for (Save& save : saves) {
    if (has_one) std::erase_if(save.files, is_of_tokenizer);
    if (has_tokenizer(save)) has_one = true;
  }
}

std::vector<SideFile> side_files_of(const std::vector<Save>& sources, const std::vector<PartOutput>& outputs,
                                    bool flat) {
  std::set<std::string> parts{""};
  for (const PartOutput& output : outputs) parts.insert(output.part.name);
  std::map<std::string, SideFile> by_name;
  for (const Save& save : sources) {
    // A part's own files go before those of the same name at the top.
    for (const bool of_a_part : {true, false}) {
      for (const SaveFile& file : save.files) {
        if (!can_be_copied(file) || file.part.empty() == of_a_part) continue;
        if (outputs[0].checkpoint.was_dequantised && describes_quantisation(file.name)) continue;
        if (flat) {
          if (const auto name = name_beside_only_part(save, file, outputs[0].part))
            by_name.emplace(*name, SideFile{save.path_of(file.name), *name, file});
        } else if (parts.contains(file.part)) {
          by_name.emplace(file.name, SideFile{save.path_of(file.name), file.name, file});
        }
      }
    }
  }
  for (const PartOutput& output : outputs) {
    for (const auto& [own_name, content] : output.checkpoint.side_files) {
      const std::string name = join_path(flat ? "" : output.part.subfolder, own_name);
      by_name[name].name = name;
      by_name[name].content = content;
    }
  }
  std::vector<SideFile> files;
  files.reserve(by_name.size());
  for (const auto& [name, file] : by_name) files.push_back(file);
  return files;
}

std::vector<std::string> plan_side_files(const std::vector<SideFile>& files, const std::vector<PartOutput>& outputs,
                                         bool flat, const std::string& folder, OutputPlan& plan, FileSystem& fs) {
  std::set<std::string> planned;
  for (const PlannedFile& file : plan.files) planned.insert(file.path);
  OutputPlan copies;
  std::vector<std::string> names;
  for (const SideFile& file : files) {
    const std::string copy = join_path(folder, file.name);
    const auto existing = fs.stat(copy);
    const bool is_in_place =
        existing && !file.content && existing->identity == fs.stat(file.source).value_or(FileInfo()).identity;
    if (planned.contains(copy) || is_in_place) continue;
    // Opened when its turn comes, as there may be more of them than a process may have open.
    SourcePtr content = file.content ? memory_source(*file.content) : open_side_file(fs, file.source, file.facts);
    const auto configured = std::ranges::find_if(outputs, [&](const PartOutput& output) {
      return file.name == join_path(flat ? "" : output.part.subfolder, "config.json");
    });
    if (configured != outputs.end())
      content = memory_source(with_context(
          file.source, [&] { return with_dtype(read_all(*content, limits::kHeaderBytes), configured->checkpoint); }));
    if (existing && !existing->is_directory && have_same_bytes(*fs.open(copy), *content)) continue;
    copies.add(copy, Layout(std::move(content)));
    names.push_back(file.name);
  }
  plan.bytes += copies.bytes;
  plan.files.insert(plan.files.begin(), copies.files.begin(), copies.files.end());
  return names;
}

void require_no_stale_side_files(const std::vector<SideFile>& files, const std::vector<std::string>& copied,
                                 const std::string& folder, FileSystem& fs) {
  const auto has = [&](std::string_view name) { return std::ranges::count(files, name, &SideFile::name) > 0; };
  const bool replaces_tokenizer = std::ranges::any_of(
      copied, [&](const std::string& name) { return is_tokenizer_file(name) && fs.exists(join_path(folder, name)); });
  for (const std::string& name : fs.list(folder)) {
    const bool would_apply =
        (weights_file_beside(name) && has("config.json")) || (replaces_tokenizer && describes_tokens(name));
    if (would_apply && !has(name))
      fail(
          "{}: it holds {}, which a loader would apply to the new model\n  hint: choose another folder, or remove that "
          "file",
          folder, name);
  }
}

}  // namespace tensorkeep
