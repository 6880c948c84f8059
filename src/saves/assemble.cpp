#include "saves/assemble.h"

#include <map>
#include <set>

#include "containers/json.h"
#include "conventions/file_names.h"
#include "conventions/save_names.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

void rename_part(Save& save, const std::string& from, const std::string& to) {
  for (SaveFile& file : save.files) {
    if (file.part == from) file.part = to;
  }
}

/// "actor" for "actor/model.pt", and "model" for "global_step10/model_states.pt".
std::string name_for_pieces(const std::string& whole) {
  const std::string name = model_name_of(whole);
  const std::string folder = contains(whole, "/") ? folder_of(whole) : "";
  if (folder.empty() || names_copy_for_resuming(base_name(folder))) return name;
  return name == "model" ? folder : join_path(folder, name);
}

/// Makes one part of the files that are named as its pieces.
void join_pieces(Save& save) {
  std::map<std::string, std::vector<std::pair<PieceName, Part>>> groups;
  std::vector<Part> parts;
  for (Part& part : save.parts) {
    const auto piece = part.refusal.empty() && part.lack.empty() ? as_piece(part.file) : std::nullopt;
    if (piece) {
      groups[piece->whole].emplace_back(*piece, std::move(part));
    } else {
      parts.push_back(std::move(part));
    }
  }
  for (auto& [whole, members] : groups) {
    std::vector<PieceName> names;
    for (const auto& member : members) names.push_back(member.first);
    const bool is_sharded = are_pieces(names);
    if (!is_sharded && !names[0].is_certain) {
      for (auto& member : members) parts.push_back(std::move(member.second));
      continue;
    }
    Part joined{.name = name_for_pieces(whole),
                .file = members[0].second.file,
                .subfolder = members[0].second.subfolder,
                .reason = members[0].second.reason};
    if (std::ranges::count(parts, joined.name, &Part::name) > 0) joined.name = whole;
    if (is_sharded) {
      joined.reason = {.text = "its files are named as the pieces of one model"};
      joined.refusal = refusal_of_pieces(members.size(), joined.file);
    }
    if (const auto count = names[0].count; count && std::ssize(members) < *count)
      joined.lack = text("only {} of its {} pieces are there", members.size(), *count);
    for (const auto& member : members) rename_part(save, member.second.name, joined.name);
    parts.push_back(std::move(joined));
  }
  save.parts = std::move(parts);
}

/// Under ZeRO the optimizer's files hold the float32 weights: under stage 3, the only ones.
void add_master_weights(Save& save) {
  for (SaveFile& file : save.files) {
    if (!holds_master_weights(base_name(file.name))) continue;
    for (Part& part : save.parts) {
      if (folder_of(part.file) != folder_of(file.name)) continue;
      if (part.refusal.empty()) {
        part.caveat = "these are the weights in the training's precision; DeepSpeed's float32 ones were not read";
      } else if (base_name(part.file).starts_with("zero_pp")) {
        part.refusal = "it is a ZeRO-3 save, whose shards cannot be joined\n  hint: run zero_to_fp32.py on it first";
        file.kind = FileKind::kModel;
        file.part = part.name;
      }
    }
  }
}

/// The subfolders that "modules.json" or "model_index.json" names.
std::set<std::string> listed_modules(FileSystem& fs, const std::string& path) {
  std::set<std::string> folders;
  try {
    const Value json = parse_json(fs.read(path));
    if (json.is_sequence()) {
      for (const Value& module : json.items()) folders.insert(module["path"].str_or(""));
    } else {
      for (const auto& entry : json.entries()) folders.insert(entry.first.str_or(""));
    }
  } catch (const DamagedError&) {  // NOLINT(bugprone-empty-catch): `verify` reports it.
  }
  return folders;
}

void mark_listed_modules(FileSystem& fs, Save& save) {
  for (const SaveFile& file : save.files) {
    if (!lists_modules(file.name)) continue;
    const std::set<std::string> folders = listed_modules(fs, save.path_of(file.name));
    for (Part& part : save.parts) {
      if (folders.contains(part.subfolder)) part.reason = {Evidence::kStated, text("{} lists it", file.name)};
    }
  }
}

/// "unet/config.json" goes with the part in "unet".
void give_side_files_to_parts(Save& save) {
  std::map<std::string, std::string> by_subfolder;
  for (const Part& part : save.parts) by_subfolder.emplace(part.subfolder, part.name);
  for (SaveFile& file : save.files) {
    if (file.kind != FileKind::kSide && file.kind != FileKind::kUnknown) continue;
    for (std::string folder = folder_of(file.name); folder != "." && file.part.empty(); folder = folder_of(folder)) {
      if (by_subfolder.contains(folder)) file.part = by_subfolder[folder];
    }
  }
}

/// "checkpoint-500" or "epoch=3.ckpt" inside "model_2" shows that to be a training. "ckpt_7.pt" inside "step_7" does
/// not, and nor does the folder that DeepSpeed puts into a Trainer's save.
void find_inner_run(Save& save) {
  std::set<double> own_numbers;
  for (const auto& number : NumberedName(base_name(save.folder)).numbers) own_numbers.insert(number.value);
  const bool is_marked = std::ranges::any_of(save.files, marks_save, &SaveFile::name);
  for (const SaveFile& file : save.files) {
    const bool is_resumed_from = file.kind == FileKind::kState && has_checkpoint_extension(file.name);
    if (file.kind != FileKind::kModel && !is_resumed_from) continue;
    for (const std::string_view name : split(file.name, '/')) {
      if (names_training_state(name) || (is_marked && names_copy_for_resuming(name))) continue;
      const auto number = plain_save_number(name);
      if (number && !own_numbers.contains(static_cast<double>(*number))) save.inner_run = name;
      // "model_2/checkpoint-2" has the folder's number by chance.
      if (number && name != base_name(file.name) && !plain_save_number(base_name(save.folder))) save.inner_run = name;
    }
  }
}

}  // namespace

std::string refusal_of_pieces(std::size_t count, const std::string& example) {
  return text(
      "it is sharded: {}, such as {}, and nothing that we read says how they join\n  hint: consolidate it with its "
      "trainer's script; or, if each is the whole model, name one",
      count == 1 ? "there is one piece" : text("there are {} pieces", count), quote(base_name(example)));
}

void assemble_parts(FileSystem& fs, Save& save) {
  join_pieces(save);
  add_master_weights(save);
  mark_listed_modules(fs, save);
  give_side_files_to_parts(save);
  find_inner_run(save);
  const bool has_main = std::ranges::any_of(save.parts, &Part::is_main);
  for (Part& part : save.parts) {
    part.is_moving_average = names_moving_average(part.name);
    // SpeechBrain's "model.ckpt" is the folder's model as "model.safetensors" would be.
    if (!has_main && part.name == "model" && part.subfolder.empty()) part.is_main = true;
  }
}

}  // namespace tensorkeep
