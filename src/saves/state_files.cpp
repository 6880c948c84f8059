#include "saves/state_files.h"

#include "conventions/file_names.h"
#include "conventions/roles.h"
#include "conventions/training_state.h"
#include "formats/format.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// A generator's bytes, a counter, or a scheduler's rates.
bool is_bookkeeping(const Tensor& tensor) {
  constexpr std::uint64_t kFewElements = 16;
  const bool is_plain_integers = is_integer(tensor.dtype) && !tensor.encoded;
  return (tensor.count() <= kFewElements || is_plain_integers) && !is_named_like_weight(tensor.name);
}

bool is_known_to_hold_no_weights(FileSystem& fs, const Save& save, const SaveFile& file) {
  const auto components = split(file.name, '/');
  const std::string name = base_name(file.name);
  if (std::ranges::none_of(components, names_training_state) || holds_master_weights(name) || marks_save(name) ||
      std::ranges::any_of(components, names_training_record))
    return false;
  try {
    const std::optional<Checkpoint> content = read_file_if_known(fs, save.path_of(file.name));
    if (!content) return false;
    const auto is_slot = [](const Tensor& tensor) { return names_optimizer_slot(tensor.name); };
    if (std::ranges::any_of(components, surely_names_state) || !content->tree[kGradientScalerKey].is_null())
      return std::ranges::all_of(content->tensors,
                                 [&](const Tensor& one) { return is_slot(one) || is_bookkeeping(one); });
    const auto is_optimizers = [&](const Tensor& tensor) { return tensor.role == Role::kOptimizer && is_slot(tensor); };
    return !content->tensors.empty() && std::ranges::all_of(content->tensors, is_optimizers);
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
  if (std::ranges::any_of(save.files, marks_indivisible_save, &SaveFile::name)) return {};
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
