#include "saves/parts.h"

#include "formats/format.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A model goes before its moving average. Null if that does not leave just one.
const Part* only_model(const Save& save) {
  if (save.parts.size() == 1) return &save.parts.front();
  const auto is_model = [](const Part& part) { return !part.is_moving_average; };
  if (std::ranges::count_if(save.parts, is_model) != 1) return nullptr;
  return &*std::ranges::find_if(save.parts, is_model);
}

}  // namespace

Checkpoint open_part(FileSystem& fs, const Save& save, const Part& part) {
  const std::string place = part.subfolder.empty() ? save.path : save.path_of(part.subfolder);
  if (!part.lack.empty()) damaged("{}: {}", place, part.lack);
  if (!part.refusal.empty()) fail("{}: {}", place, part.refusal);
  if (part.headers) return *part.headers;
  return read_file(fs, save.path_of(part.file));
}

Checkpoint open_all_parts(FileSystem& fs, const Save& save) {
  Checkpoint all{.path = save.path};
  for (const Part& part : save.parts) {
    if (!part.refusal.empty()) continue;
    for (Tensor& tensor : open_part(fs, save, part).tensors) {
      if (save.parts.size() > 1) {
        tensor.name = text("{}/{}", part.name, tensor.name);
        tensor.name_in_set.clear();
      }
      all.tensors.push_back(std::move(tensor));
    }
  }
  return all;
}

PartChoice choose_part(const Save& save, const std::string& wanted, Purpose purpose, const Observer& observer) {
  if (save.parts.empty()) damaged("{}: its weights are missing", save.path);
  // "model" is also what many a file calls its weights, so in a file the name is always meant inside.
  if (!save.is_folder) return {&save.parts.front(), wanted};
  if (const Part* named = save.find_part(wanted)) return {named};
  if (save.parts.size() == 1) return {&save.parts.front(), wanted};
  if (!wanted.empty())
    fail("{}: there is no part {}\n  hint: it has {}", save.path, quote(wanted), some_of(save.part_names(), 12));

  const Part* chosen = only_model(save);
  const auto main = std::ranges::find_if(save.parts, &Part::is_main);
  if (!chosen && purpose == Purpose::kLook && main != save.parts.end()) chosen = &*main;
  if (!chosen) {
    fail("{}: it holds several models: {}\n  hint: choose one with --part{}", save.path, some_of(save.part_names(), 12),
         purpose == Purpose::kExport ? "; a folder, as in `-o out/`, gets them all" : "");
  }
  std::vector<std::string> others = save.part_names();
  std::erase(others, chosen->name);
  observer.note(text("taking the part {}, and not {}; --part chooses", quote(chosen->name), some_of(others, 8)));
  return {chosen};
}

}  // namespace tensorkeep
