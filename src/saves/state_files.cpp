#include "saves/state_files.h"

#include "conventions/file_names.h"
#include "conventions/roles.h"
#include "formats/format.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A generator's bytes and a scheduler's rates are no weights, whatever their names.
bool may_be_weights(const Tensor& tensor) {
  constexpr std::uint64_t kFewElements = 16;
  if (tensor.count() <= kFewElements && !is_named_like_weight(tensor.name)) return false;
  if (is_integer(tensor.dtype) && !tensor.encoded) return false;
  return tensor.role != Role::kOptimizer || names_master_weights(tensor.name);
}

bool is_known_to_hold_no_weights(FileSystem& fs, const Save& save, const SaveFile& file) {
  const auto components = split(file.name, '/');
  const std::string name = base_name(file.name);
  if (std::ranges::none_of(components, names_training_state) || holds_master_weights(name) || marks_save(name) ||
      names_training_arguments(name) || std::ranges::any_of(components, names_training_record))
    return false;
  try {
    const std::optional<Checkpoint> content = read_file_if_known(fs, save.path_of(file.name));
    return content && std::ranges::none_of(content->tensors, may_be_weights);
  } catch (const IoError&) {
    throw;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

std::vector<std::string> removable_state_files(FileSystem& fs, const Save& save) {
  // Where the model does not open by itself, we cannot know what it takes to put it together.
  const auto opens = [](const Part& part) { return part.refusal.empty() && part.lack.empty(); };
  if (save.parts.empty() || !std::ranges::all_of(save.parts, opens)) return {};
  std::vector<std::string> names;
  for (const SaveFile& file : save.files) {
    const bool is_read_by_itself = file.kind == FileKind::kState && file.read_through.empty() && !file.is_closed_folder;
    if (!is_read_by_itself || !is_known_to_hold_no_weights(fs, save, file)) continue;
    names.push_back(file.name);
    for (const SaveFile& other : save.files) {
      if (other.read_through == file.name) names.push_back(other.name);
    }
  }
  return names;
}

}  // namespace tensorkeep
