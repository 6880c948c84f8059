#include "saves/join.h"

#include <cerrno>

#include "conventions/file_names.h"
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

}  // namespace

void join_pieces_by_content(FileSystem& fs, Save& save) {
  for (Part& part : save.parts) {
    if (!as_piece(part.file)) continue;
    const bool is_of_engine = names_model_states(base_name(part.file));
    if (is_of_engine) add_master_weights(save, part);
    if (part.lack.empty() && (is_of_engine || !part.refusal.empty())) join(fs, save, part, is_of_engine);
  }
}

}  // namespace tensorkeep
