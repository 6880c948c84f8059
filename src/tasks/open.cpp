#include "tensorkeep/tasks/open.h"

#include <algorithm>
#include <span>
#include <unordered_map>
#include <vector>

#include "conventions/weight_copies.h"
#include "ops/model_only.h"
#include "tasks/locate.h"
#include "tasks/open_save.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/parts.h"
#include "tensorkeep/ops/select.h"

namespace tensorkeep {
namespace {

/// Those of the model that is meant when none is named, as the part `name`.
std::vector<Tensor> default_model_as(const Checkpoint& checkpoint, const std::string& name) {
  std::vector<Tensor> tensors;
  if (!checkpoint.parts || checkpoint.parts->empty() || !checkpoint.parts->front().is_default) return tensors;
  for (const Tensor& tensor : checkpoint.tensors) {
    const bool is_of_model = tensor.role == Role::kModel && tensor.kind != TensorKind::kBookkeeping;
    if (is_of_model && tensor.part == checkpoint.parts->front().name) tensors.emplace_back(tensor).part = name;
  }
  return tensors;
}

bool has_weights_of(const std::vector<Tensor>& model, const std::vector<Tensor>& average) {
  std::unordered_map<std::string_view, const Tensor*> by_key;
  for (const Tensor& tensor : model) by_key.emplace(key_in_part(tensor), &tensor);
  return std::ranges::all_of(average, [&](const Tensor& tensor) {
    const auto twin = by_key.find(key_in_part(tensor));
    return twin == by_key.end() ? tensor.kind == TensorKind::kCounter : twin->second->shape == tensor.shape;
  });
}

/// What one of a save's models has, and a moving average of it lacks.
struct Completion {
  std::string model;
  /// With that model's names, if it had none.
  Checkpoint average;
  std::vector<Tensor> tensors;
  std::vector<std::string> files;
};

/// One for each model that the average may be of.
std::vector<Completion> completions_of(const Save& save, const Part& part, const Checkpoint& average, FileSystem& fs) {
  std::vector<Completion> completions;
  for (const Part& other : save.parts) {
    if (other.is_moving_average || !other.refusal.empty()) continue;
    const Checkpoint model = open_part(fs, save, other);
    std::vector<Tensor> both = default_model_as(model, other.name);
    Checkpoint named = average;
    if (both.empty() || !give_names_from(model, named)) continue;
    Checkpoint copy{.tensors = default_model_as(named, part.name)};
    if (!has_weights_of(both, copy.tensors)) continue;
    both.insert(both.end(), copy.tensors.begin(), copy.tensors.end());
    copy.parts = std::vector<PartFacts>{{.name = part.name, .copy_of = other.name, .is_copy = true}};
    completions.push_back({other.name, std::move(named), lacking_from_copy(copy, both), model.files});
  }
  // "net_ema" is of "net", although "critic" may have the same design.
  const auto is_namesake = [&](const Completion& one) { return contains(part.name, one.model); };
  if (std::ranges::any_of(completions, is_namesake))
    std::erase_if(completions, [&](const Completion& one) { return !is_namesake(one); });
  return completions;
}

/// The parts that are a moving average of another one in the same file.
std::vector<std::string> averages_inside(const Checkpoint& checkpoint) {
  std::vector<std::string> names;
  for (const PartFacts& part : checkpoint.parts.value_or(std::vector<PartFacts>())) {
    if (part.is_copy && is_name_of_average(part.name)) names.push_back(part.name);
  }
  return names;
}

/// As within one file, it gets its model's names; and its buffers and frozen weights, where it has only the parameters.
Checkpoint completed_from_model(const Save& save, const Part& part, Checkpoint average, const Context& context) {
  // As ema-pytorch's does, the file may hold the model that is followed too.
  const std::vector<std::string> inner = averages_inside(average);
  if (inner.size() == 1) return take_part(std::move(average), inner[0], context);
  // A file of several models stays as it is.
  if (!inner.empty() || default_model_as(average, part.name).empty()) return average;
  const std::vector<Completion> completions = completions_of(save, part, average, *context.fs);
  if (completions.empty()) return select(std::move(average), {.model_only = true}, context);
  const bool is_whole = std::ranges::all_of(completions, [](const Completion& one) { return one.tensors.empty(); });
  if (completions.size() > 1 && !is_whole) {
    fail(
        "{}: it lacks tensors, such as buffers, that may be those of {} or of {}\n  hint: name its own file, to take "
        "it as it is",
        average.path, quote(completions[0].model), quote(completions[1].model));
  }
  const Completion& completion = completions[0];
  average = select(completion.average, {.model_only = true}, context);
  const std::size_t own_count = average.tensors.size();
  complete_copy(average, completion.tensors, context);
  for (Tensor& added : std::span(average.tensors).subspan(own_count)) {
    added.part = added.weight_set = added.name_in_part = "";
    added.name_in_set = added.name;
    if (!average.tree.is_null()) average.tree.add(added.name, Value::tensor(added.name));
  }
  average.files.insert(average.files.end(), completion.files.begin(), completion.files.end());
  return average;
}

}  // namespace

Checkpoint open_and_warn(const Save& save, const Part& part, const Context& context) {
  Checkpoint checkpoint = open_part(*context.fs, save, part);
  for (const std::string& warning : checkpoint.warnings) context.note(text("{}: {}", checkpoint.path, warning));
  if (!part.caveat.empty()) context.note(text("{}: {}", checkpoint.path, part.caveat));
  return checkpoint;
}

Checkpoint open_chosen(const Save& save, const PartChoice& choice, bool was_named, const Context& context) {
  Checkpoint checkpoint = open_and_warn(save, *choice.part, context);
  if (!was_named || !choice.part->is_moving_average || !choice.inner_part.empty()) return checkpoint;
  return completed_from_model(save, *choice.part, std::move(checkpoint), context);
}

Checkpoint open_save(const Save& save, const Edits& edits, Purpose purpose, const Context& context) {
  const PartChoice choice = choose_part(save, edits.part, purpose, context);
  Edits inner = edits;
  inner.part = choice.inner_part;
  return restructure(open_chosen(save, choice, !edits.part.empty(), context), inner, context);
}

Checkpoint open_edited(const std::string& path, const Edits& edits, const Context& context) {
  return open_save(save_at(locate(path, context), context), edits, Purpose::kLook, context);
}

Checkpoint open(const std::string& path, const Context& context) {
  const Save save = save_at(locate(path, context), context);
  return open_and_warn(save, *choose_part(save, "", Purpose::kLook, context).part, context);
}

bool is_run(const std::string& path, const Context& context) {
  if (!context.fs->is_directory(path)) return false;
  const Location location = locate(path, context);
  return location.kind == Location::Kind::kRun && !location.save;
}

}  // namespace tensorkeep
