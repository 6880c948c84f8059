#include "saves/assemble.h"

#include <cmath>
#include <map>
#include <set>

#include "containers/json.h"
#include "conventions/file_names.h"
#include "conventions/save_names.h"
#include "io/paths.h"
#include "saves/join.h"
#include "saves/outline.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// "actor" for "actor/model.pt", and "model" for "global_step10/model_states.pt".
std::string name_for_pieces(const std::string& whole) {
  std::string name = model_name_of(whole);
  const std::string folder = contains(whole, "/") ? folder_of(whole) : "";
  if (folder.empty() || names_copy_for_resuming(base_name(folder))) return name;
  return name == "model" ? folder : join_path(folder, name);
}

/// Ranks are numbered from 0. A pipeline's layers need not be: one without weights has no file.
bool has_gap(const std::vector<PieceName>& names) {
  if (!std::ranges::all_of(names, &PieceName::numbers_ranks)) return false;
  return std::ranges::max(names, {}, &PieceName::index).index >= std::ssize(names);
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
    if (is_sharded && has_gap(names)) joined.lack = "one of its ranks' files is missing";
    for (const auto& member : members) rename_part(save, member.second.name, joined.name);
    parts.push_back(std::move(joined));
  }
  save.parts = std::move(parts);
}

/// "optim_world_size_4_rank_0.pt" says how many of its kind there should be.
void mark_incomplete_state(Save& save) {
  std::map<std::pair<std::string, std::int64_t>, std::vector<SaveFile*>> groups;
  for (SaveFile& file : save.files) {
    const auto piece = file.kind == FileKind::kState ? as_piece(file.name) : std::nullopt;
    if (piece && piece->count) groups[{piece->whole, *piece->count}].push_back(&file);
  }
  for (const auto& [whole, files] : groups) {
    if (std::ssize(files) < whole.second)
      files[0]->lack = text("only {} of the {} files like {} are there", files.size(), whole.second,
                            quote(base_name(files[0]->name)));
  }
}

/// The subfolders that "modules.json" or "model_index.json" names, and for each whether it must have weights.
std::map<std::string, bool> listed_modules(FileSystem& fs, const std::string& path) {
  std::map<std::string, bool> folders;
  try {
    const Value json = parse_json(fs.read(path));
    if (json.is_sequence()) {
      for (const Value& module : json.items())
        folders[module["path"].str_or("")] = module_has_weights(module["type"].str_or(""));
    } else {
      for (const auto& entry : json.entries()) folders[entry.first.str_or("")] = false;
    }
  } catch (const DamagedError&) {  // NOLINT(bugprone-empty-catch): `verify` reports it.
  }
  return folders;
}

void mark_listed_modules(FileSystem& fs, Save& save) {
  for (const SaveFile& file : save.files) {
    if (!lists_modules(file.name)) continue;
    const Reason reason{Evidence::kStated, text("{} lists it", file.name)};
    for (const auto& [folder, needs_weights] : listed_modules(fs, save.path_of(file.name))) {
      const auto part = std::ranges::find(save.parts, folder, &Part::subfolder);
      if (part != save.parts.end()) {
        part->reason = reason;
      } else if (needs_weights && !contains(folder, "..")) {
        const std::string name = folder.empty() ? "model" : folder;
        save.parts.push_back({.name = name, .subfolder = folder, .reason = reason, .is_main = folder.empty()});
        save.parts.back().lack = text("{} lists the module {}, but its weights are missing", file.name, quote(name));
      }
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

/// Saves inside: "epoch_1.pt" and "epoch_2.pt" in any folder, or just "checkpoint-500" in "model_2". One "ckpt_700.pt"
/// in "epoch_7" is that save's own file, and so is the folder that DeepSpeed makes in it.
std::string numbered_save_inside(const Save& save) {
  const std::string own_name = base_name(save.folder);
  std::set<double> own_numbers;
  for (const auto& number : NumberedName(own_name).numbers) own_numbers.insert(number.value);
  const bool is_named_as_save = plain_save_number(own_name).has_value();
  std::map<std::string, std::set<std::int64_t>> numbers_by_series;
  for (const SaveFile& file : save.files) {
    if (file.kind != FileKind::kModel && (file.kind != FileKind::kState || !has_checkpoint_extension(file.name)))
      continue;
    for (const std::string_view name : split(file.name, '/')) {
      const auto number = names_training_state(name) ? std::nullopt : plain_save_number(name);
      if (!number) continue;
      auto& numbers = numbers_by_series[without_numbers(name)];
      numbers.insert(*number);
      const bool is_subfolder = name != base_name(file.name) && !names_copy_for_resuming(name);
      const bool has_other_number = !own_numbers.contains(static_cast<double>(*number));
      const bool is_in_training =
          !is_named_as_save && !names_copy_for_resuming(name) && (has_other_number || is_subfolder);
      if (numbers.size() > 1 || is_in_training || (is_subfolder && has_other_number)) return std::string(name);
    }
  }
  return "";
}

/// "epoch_3/head_256.pt" and a larger "epoch_3/head_512.pt".
bool are_sizes_of_parts(const Save& save, const std::set<double>& numbers) {
  const auto is_usual_size = [](double number) {
    return number <= 4096 && std::fmod(number, 32) == 0 && std::fmod(number, 100) != 0;
  };
  std::set<std::uint64_t> file_sizes;
  for (const Part& part : save.parts) {
    const SaveFile* file = save.find_file(part.file);
    if (file && !file_sizes.insert(file->size).second) return false;
  }
  return plain_save_number(base_name(save.folder)) && std::ranges::all_of(numbers, is_usual_size);
}

/// Signs of a training without such words: "best.pt" beside "last.pt", or "model_100.pt" beside "model_200.pt". The
/// parts of one save are numbered from 0 or 1, as "model_1" and "model_2" are.
std::string other_sign_of_training(const Save& save) {
  std::set<std::string> aliases;
  std::map<std::string, std::set<double>> numbers_by_series;
  for (const Part& part : save.parts) {
    if (!part.refusal.empty() || !part.pieces.empty() || part.file.empty()) continue;
    const NumberedName name(base_name(part.file));
    if (is_alias(name.name)) aliases.insert(part.file);
    if (aliases.size() > 1 && is_best_alias(base_name(*aliases.begin())) != is_best_alias(name.name)) return name.name;
    if (name.numbers.size() != 1 || !name.variant.empty() || is_published_name(name.name)) continue;
    auto& numbers = numbers_by_series[join_path(part.subfolder, name.series)];
    numbers.insert(name.numbers[0].value);
    if (numbers.size() < 2 || *numbers.rbegin() <= static_cast<double>(save.parts.size())) continue;
    if (!are_sizes_of_parts(save, numbers)) return name.name;
  }
  return "";
}

}  // namespace

void rename_part(Save& save, const std::string& from, const std::string& to) {
  for (SaveFile& file : save.files) {
    if (file.part == from) file.part = to;
  }
}

std::string refusal_of_pieces(std::size_t count, const std::string& example, std::string_view why) {
  return text(
      "it is sharded: {}, such as {}, and {}\n  hint: consolidate it with its "
      "trainer's script; or, if each is the whole model, name one",
      count == 1 ? "there is one piece" : text("there are {} pieces", count), quote(base_name(example)), why);
}

void assemble_parts(FileSystem& fs, Save& save) {
  join_pieces(save);
  join_pieces_by_content(fs, save);
  join_collections(fs, save);
  mark_incomplete_state(save);
  mark_listed_modules(fs, save);
  give_side_files_to_parts(save);
  if (save.inner_run.empty()) save.inner_run = numbered_save_inside(save);
  if (save.inner_run.empty()) save.inner_run = other_sign_of_training(save);
  const bool has_main = std::ranges::any_of(save.parts, &Part::is_main);
  for (Part& part : save.parts) {
    part.is_moving_average = names_moving_average(part.name);
    // SpeechBrain's "model.ckpt" is the folder's model as "model.safetensors" would be.
    if (!has_main && part.name == "model" && part.subfolder.empty()) part.is_main = true;
  }
}

}  // namespace tensorkeep
