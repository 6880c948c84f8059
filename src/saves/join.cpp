#include "saves/join.h"

#include <cerrno>

#include "conventions/file_names.h"
#include "core/tree.h"
#include "formats/format.h"
#include "formats/torch/pieces.h"
#include "io/paths.h"
#include "saves/assemble.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

std::vector<std::string> pieces_of(const Save& save, const Part& part) {
  std::vector<std::string> names;
  for (const SaveFile& file : save.files) {
    if (file.kind == FileKind::kModel && file.part == part.name) names.push_back(file.name);
  }
  return names;
}

/// Under ZeRO the optimizer's files hold the float32 weights: under stage 3, the only ones.
void add_master_weights(Save& save, const Part& part) {
  for (SaveFile& file : save.files) {
    if (!holds_master_weights(base_name(file.name)) || folder_of(file.name) != folder_of(part.file)) continue;
    file.kind = FileKind::kModel;
    file.part = part.name;
  }
}

void join(FileSystem& fs, const Save& save, Part& part, bool is_of_engine) {
  std::vector<std::string> names = pieces_of(save, part);
  if (names.size() == 1 && part.refusal.empty()) return;
  std::vector<std::string> paths(names.size());
  std::ranges::transform(names, paths.begin(), [&](const std::string& name) { return save.path_of(name); });
  try {
    Checkpoint whole = is_of_engine ? torch::join_deepspeed(fs, paths) : torch::join_dtensors(fs, paths);
    part.reason = {Evidence::kChecked, "its files say how they join"};
    part.headers = std::make_shared<const Checkpoint>(std::move(whole));
    part.pieces = std::move(names);
    part.refusal.clear();
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
    part.lack = error.what();
  } catch (const DamagedError& error) {
    part.lack = error.what();
  } catch (const Error& error) {
    if (part.refusal.empty()) {
      part.caveat = text("these are the weights in the training's precision, not the float32 ones: {}", error.what());
    } else {
      part.refusal = refusal_of_pieces(names.size(), part.file, error.what());
    }
  }
}

void nest_under(const std::string& key, const Checkpoint& item, Checkpoint& whole) {
  whole.format = item.format;
  whole.description = item.description;
  whole.files.insert(whole.files.end(), item.files.begin(), item.files.end());
  whole.tree.add(key, transform(item.tree, [&](const Value& value, const std::string&) {
                   return value.is(Value::Kind::kTensor) ? std::optional(Value::tensor(join_path(key, value.str())))
                                                         : std::nullopt;
                 }));
  for (Tensor tensor : item.tensors) {
    static_cast<TensorFacts&>(tensor) = {.role = tensor.role};
    tensor.name = join_path(key, tensor.name);
    whole.tensors.push_back(std::move(tensor));
  }
}

}  // namespace

void join_collections(FileSystem& fs, Save& save) {
  const auto is_collection = [](const Part& part) {
    return part.headers && part.headers->framework == Framework::kFlax &&
           (names_collection(part.name) || names_moving_average(part.name));
  };
  const auto is_read = [&](const Part& part) { return names_collection(part.name) && is_collection(part); };
  if (std::ranges::count_if(save.parts, is_read) < 2) return;
  Part whole{.name = "model", .reason = {.text = "its items are named as Flax's collections"}};
  Checkpoint joined{.path = save.path, .tree = Value::map()};
  for (const Part& part : save.parts) {
    if (!is_collection(part)) continue;
    nest_under(part.name, *part.headers, joined);
    whole.pieces.push_back(part.file);
    rename_part(save, part.name, whole.name);
  }
  std::erase_if(save.parts, is_collection);
  finish_reading(joined, fs);
  whole.file = whole.pieces.front();
  whole.headers = std::make_shared<const Checkpoint>(std::move(joined));
  save.parts.push_back(std::move(whole));
}

void join_pieces_by_content(FileSystem& fs, Save& save) {
  for (Part& part : save.parts) {
    if (!as_piece(part.file)) continue;
    const bool is_of_engine = names_model_states(base_name(part.file));
    if (is_of_engine) add_master_weights(save, part);
    if (part.lack.empty() && (is_of_engine || !part.refusal.empty())) join(fs, save, part, is_of_engine);
  }
}

}  // namespace tensorkeep
