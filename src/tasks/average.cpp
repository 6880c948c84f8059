#include "tensorkeep/tasks/average.h"

#include <set>

#include "containers/json.h"
#include "conventions/adapters.h"
#include "conventions/file_names.h"
#include "conventions/peft_settings.h"
#include "conventions/roles.h"
#include "conventions/running_means.h"
#include "formats/format.h"
#include "io/paths.h"
#include "ops/adapter_mean.h"
#include "ops/fit.h"
#include "ops/kinship.h"
#include "saves/agreement.h"
#include "tasks/adapters.h"
#include "tasks/average_inputs.h"
#include "tasks/export.h"
#include "tasks/held_tallies.h"
#include "tasks/open_save.h"
#include "tasks/output_format.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/mean.h"

namespace tensorkeep {
namespace {

/// Names only as much of each path as tells the inputs apart: the result may be published.
std::string provenance(const Average& average) {
  std::set<std::string> names;
  for (const Ingredient& input : average.inputs) names.insert(base_name(input.path));
  const Value inputs = Value::list();
  const Value weights = Value::list();
  const Value scores = Value::list();
  for (const Ingredient& input : average.inputs) {
    inputs.push_back(names.size() == average.inputs.size()
                         ? base_name(input.path)
                         : join_path(base_name(folder_of(input.path)), base_name(input.path)));
    weights.push_back(input.weight);
    scores.push_back(input.score);
  }
  const Value record = Value::map({{"inputs", inputs}, {"weights", weights}});
  if (!average.metric.empty()) record.add("scores", Value::map({{average.metric, scores}}));
  return to_json(record);
}

/// The part of another input that is averaged with `part` of the last. A file has only one, whatever it is called.
PartChoice counterpart_in(const Save& save, const PartChoice& part, const Save& last, const std::string& wanted) {
  if (&save == &last) return part;
  if (const Part* namesake = save.is_folder ? save.find_part(part.part->name) : nullptr)
    return {namesake, part.inner_part};
  if (save.parts.size() > 1 && last.parts.size() > 1)
    fail<MismatchError>("{}: lacks the part {}, which {} has", save.path, quote(part.part->name), last.path);
  // An export of a part may be averaged with that part.
  const bool is_export_of_part = save.parts.size() == 1 && last.parts.size() > 1;
  return choose_part(save, is_export_of_part ? "" : wanted, Purpose::kExport, {});
}

std::vector<std::string> with_lora_shape(std::vector<std::string> may_differ) {
  may_differ.insert(may_differ.end(), settings_of_lora_shape().begin(), settings_of_lora_shape().end());
  return may_differ;
}

void require_same_configurations(const Choice& choice, const std::vector<PartChoice>& parts,
                                 const AverageOptions& options, const Context& context) {
  std::vector<std::string> names;
  names.reserve(parts.size());
  for (const PartChoice& part : parts) names.push_back(part.part->name);
  const auto has_known_scales = [&](const PartChoice& part) {
    return !configuration_of(choice.saves.back(), *part.part, kAdapterConfigFile, *context.fs)["peft_type"].is_null();
  };
  const bool rescales = !options.elementwise && std::ranges::any_of(parts, has_known_scales);
  const std::vector<std::string> may_differ = rescales ? with_lora_shape(options.may_differ) : options.may_differ;
  for (const Save& save : std::span(choice.saves).first(choice.saves.size() - 1))
    require_same_configuration(choice.saves.back(), save, names, may_differ, context);
}

void note_what_is_averaged(const std::vector<Checkpoint>& inputs, std::size_t newest, const Average& average,
                           const std::string& part_name, const Context& context) {
  if (!context.on_note) return;
  const std::string source = printable(base_name(average.inputs[newest].path));
  std::vector<std::string> means;
  std::vector<std::string> taken;
  for (const Tensor& tensor : average.checkpoint.tensors) (is_averaged(tensor) ? means : taken).push_back(tensor.name);
  context.tally(part_name.empty() ? "averaged" : text("of {} averaged", quote(part_name)), "tensor", means);
  context.tally("taken from " + source, "tensor", taken);
  if (const auto differing = differing_but_not_averaged(inputs, newest); !differing.empty()) {
    context.note(
        text("not averaged, though they differ between the inputs, and taken from {}: {}; --role 'NAME=model' "
             "averages a float tensor",
             source, some_of(differing, 8)));
  }
}

/// An adapter's factors start from noise of their own, so they are not compared.
void note_unrelated(const std::vector<Checkpoint>& inputs, std::size_t newest, const Adapter& adapter,
                    const Context& context) {
  if (!context.on_note || (adapter.is_present() && !adapter.holds_base)) return;
  Checkpoint reference{.tensors = inputs[newest].tensors};
  std::erase_if(reference.tensors,
                [&](const Tensor& tensor) { return std::ranges::binary_search(adapter.own_tensors, tensor.name); });
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (i == newest || !are_unrelated(reference, inputs[i])) continue;
    return context.note(
        text("{}{} and {} are too far apart to have come from one initialisation, so their mean is noise", kWarning,
             inputs[i].path, inputs[newest].path));
  }
}

struct PartAverage {
  Average average;
  /// The index of the input that gave all that is not averaged.
  std::size_t newest = 0;
  /// As they were averaged.
  std::vector<Checkpoint> inputs;
};

/// Sets the average's checkpoint, and for an adapter its rank.
void compute(Average& average, const std::vector<Checkpoint>& inputs, const std::vector<Adapter>& adapters,
             const MeanOptions& how, const AverageOptions& options, const Context& context) {
  if (options.elementwise && options.rank) fail("give either --rank or --elementwise");
  const bool changes_rank = options.rank && adapters[how.newest].is_present() && !adapters[how.newest].is_linear;
  if (!changes_rank && (options.elementwise || !needs_adapter_mean(inputs, adapters))) {
    average.checkpoint = mean(inputs, how);
    return;
  }
  AdapterMean result = mean_of_adapters(inputs, adapters, how, {options.rank, options.keeps_ranks});
  average.checkpoint = std::move(result.checkpoint);
  average.rank = result.rank;
  average.error = result.error;
  context.note(result.summary);
}

/// A live model's configuration lies in its step, and so has not been compared with the side files.
void require_same_records(const std::vector<Checkpoint>& inputs, const std::vector<Adapter>& adapters,
                          const AverageOptions& options, const Context& context) {
  const std::vector<std::string> may_differ = with_lora_shape(options.may_differ);
  for (std::size_t i = 0; i + 1 < inputs.size(); ++i) {
    if (!can_give_adapter_file(inputs[i]) || adapters[i].config.is_null() || adapters.back().config.is_null()) continue;
    require_same_settings(kAdapterConfigFile, inputs.back().path, adapters.back().config, inputs[i].path,
                          adapters[i].config, may_differ, context);
  }
}

/// A model that was published with LoRA layers has their rank in its own configuration, under a name that we do not
/// know.
void require_rank_that_loads(const Save& save, const Checkpoint& input, const Adapter& adapter,
                             const Average& average) {
  if (!average.rank || !adapter.holds_base || !adapter.config.is_null() || !save.find_file("config.json")) return;
  const std::int64_t rank = std::ranges::max_element(adapter.layers, {}, &LoraLayer::rank)->rank;
  if (average.rank != rank && !find_format(input.format)->is_run_step)
    fail("{}: the exact mean of its LoRA layers has rank {}, and its configuration is for {}\n  hint: give --rank {}",
         save.path, *average.rank, rank, rank);
}

void require_use_for_rank(const AverageOptions& options, bool has_lora) {
  if (options.rank && !has_lora) fail("--rank is for LoRA, and the inputs hold none");
}

/// The weights of a live model that its training has changed, although they are no part of its adapter.
std::vector<std::string> changed_weights(const std::vector<Checkpoint>& inputs) {
  std::vector<std::string> names;
  for (const Checkpoint& input : std::span(inputs).subspan(1)) {
    const auto others = input.by_name();
    for (const Tensor& tensor : inputs[0].tensors) {
      const auto other = others.find(tensor.name);
      if (other != others.end() && !have_same_values(tensor, *other->second)) names.push_back(tensor.name);
    }
  }
  return names;
}

/// Says whether an input is to lose all but its model. May be empty.
using WantsModelOnly = std::function<bool(const Checkpoint& input)>;

PartAverage average_part(const Choice& choice, const PartChoice& part, const AverageOptions& options,
                         const WantsModelOnly& wants_model_only, const Context& context) {
  const Context quiet = context.without_notes();
  std::vector<Checkpoint> inputs;
  std::vector<PartChoice> own_parts;
  // What holds for each input is said once.
  Context opening = context;
  std::set<std::string> told;
  opening.on_note = [&](const std::string& note) {
    if (told.insert(note).second) context.note(note);
  };
  for (const Save& save : choice.saves) {
    own_parts.push_back(counterpart_in(save, part, choice.saves.back(), options.edits.part));
    inputs.push_back(open_chosen(save, own_parts.back(), !options.edits.part.empty(), opening));
  }
  const std::vector<std::size_t> oldest_first = by_age(inputs, choice.from_run, options.ema || options.decay);
  const std::size_t newest = oldest_first.back();
  for (const Checkpoint& input : std::span(inputs).first(inputs.size() - 1)) require_same_origin(inputs.back(), input);
  const std::vector<double> running =
      options.running_mean ? weights_of_running_means(inputs, options) : std::vector<double>();
  Edits edits = options.edits;
  if (!edits.selection.model_only && wants_model_only)
    edits.selection.model_only = std::ranges::any_of(inputs, wants_model_only);
  std::vector<Adapter> adapters(inputs.size());
  std::vector<std::optional<std::int64_t>> steps;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    steps.push_back(choice.from_run ? choice.inputs[i].step : inputs[i].step);
    edits.part = options.running_mean ? kRunningMeanPart : own_parts[i].inner_part;
    inputs[i] = restructure(std::move(inputs[i]), edits, i == newest ? context : quiet);
    if (!options.elementwise)
      adapters[i] = adapter_of(choice.saves[i], *own_parts[i].part, inputs[i], options.alpha, *context.fs);
  }
  require_use_for_alpha(options.alpha, std::ranges::any_of(adapters, &Adapter::takes_given_alpha));

  Average average{.inputs = choice.inputs, .metric = choice.ranking ? choice.ranking->metric : ""};
  const std::vector<double> weights = options.running_mean ? running : weights_for(oldest_first, steps, options);
  require_same_records(inputs, adapters, options, context);
  compute(average, inputs, adapters, {weights, newest, edits.dtype}, options, context);
  require_rank_that_loads(choice.saves[newest], inputs[newest], adapters[newest], average);
  if (!choice.is_one_training) note_unrelated(inputs, newest, adapters[newest], context);
  for (std::size_t i = 0; i < weights.size(); ++i) average.inputs[i].weight = weights[i];
  average.checkpoint.metadata[kAverageKey] = provenance(average);
  const bool has_several = choice.saves.back().parts.size() > 1;
  note_what_is_averaged(inputs, newest, average, has_several ? part.part->name : "", context);
  return {std::move(average), newest, std::move(inputs)};
}

/// Where the trainer's own scripts look for it in a pickle.
void put_under_model_entry(Checkpoint& model, const std::string& output, const SaveOptions& options) {
  if (find_format(output_format(model, output, options))->keeps != Keeps::kObjects) return;
  model.tree = Value::map({{std::string(kModelEntry), model.structure()}});
}

/// A folder gets every part, so one that only some inputs have cannot be passed over.
void require_same_parts(const std::vector<Save>& saves) {
  for (const Save& save : saves) {
    for (const Part& part : save.parts) {
      if (save.parts.size() > 1 && !saves.back().find_part(part.name))
        fail<MismatchError>("{}: lacks the part {}, which {} has\n  hint: choose one with --part", saves.back().path,
                            quote(part.name), save.path);
      if (saves.back().parts.size() > 1 && save.parts.size() == 1)
        fail<MismatchError>("{}: holds one model, but {} holds several\n  hint: choose one with --part", save.path,
                            saves.back().path);
    }
  }
}

}  // namespace

Average write_average(Choice choice, const std::string& output, const AverageOptions& options,
                      const SaveOptions& save_options, const Context& callers) {
  HeldTallies held(callers);
  const Context& context = held.context();
  for (Save& save : choice.saves) exclude_output(save, output, *context.fs);
  const std::vector<PartChoice> parts =
      parts_for_output(choice.saves.back(), options.edits.part, output, save_options, context);
  const bool takes_all = options.edits.part.empty() && parts.size() == choice.saves.back().parts.size();
  if (takes_all) require_same_parts(choice.saves);
  require_same_configurations(choice, parts, options, context);
  std::vector<PartOutput> outputs;
  PartAverage main;
  SaveOptions settled = save_options;
  bool has_lora = false;
  for (const PartChoice& part : parts) {
    // The first input settles the format, if the output's name does not.
    std::string format;
    bool makes_adapter = false;
    const auto changes_format = [&](const Checkpoint& input) {
      makes_adapter =
          parts.size() == 1 && save_options.like.empty() && can_give_adapter_file(input) &&
          (names_a_folder(output, *context.fs) || (is_model_folder(choice.saves.back()) && !names_a_file(output)));
      const bool is_for_loader =
          makes_adapter || !save_options.like.empty() ||
          makes_model_folder(choice.saves.back(), *part.part, input, output, save_options, *context.fs);
      if (format.empty())
        format = output_format(input, output, is_for_loader ? for_model_folder(save_options, output) : save_options);
      if (is_for_loader) return true;
      if (save_options.format.empty() && is_loaded_whole(input, output)) return false;
      // One pickle's structure fits another.
      const auto keeps_objects = [](const std::string& name) { return find_format(name)->keeps == Keeps::kObjects; };
      return format != input.format && !(keeps_objects(format) && keeps_objects(input.format));
    };
    PartAverage result = average_part(choice, part, options, changes_format, context);
    if (parts.size() == 1 && !format.empty()) settled.format = format;
    outputs.push_back({*part.part, result.average.checkpoint, !options.edits.part.empty()});
    if (options.running_mean) put_under_model_entry(outputs.back().checkpoint, output, settled);
    if (auto file =
            makes_adapter ? as_adapter_file(result.average.checkpoint, changed_weights(result.inputs)) : std::nullopt) {
      context.note("writing the adapter alone, as PEFT saves it; `tensorkeep merge` writes the whole model");
      outputs.back().checkpoint = *std::move(file);
      outputs.back().part.file = weights_file_beside(kAdapterConfigFile).value_or("");
    }
    if (result.average.rank) has_lora = true;
    if (outputs.size() == 1 || part.part->is_main) main = std::move(result);
  }
  require_use_for_rank(options, has_lora);
  std::vector<Save> newest_first(choice.saves.rbegin(), choice.saves.rend());
  // Parts are known by the names that the last input has for them.
  if (choice.saves[main.newest].part_names() == choice.saves.back().part_names())
    std::swap(newest_first[0], newest_first[newest_first.size() - 1 - main.newest]);
  keep_first_tokenizer(newest_first);
  main.average.output = write_export(std::move(outputs), newest_first, output, settled, context);
  held.release();
  return std::move(main.average);
}

Average averaged(const std::vector<std::string>& paths, const AverageOptions& options, const Context& context) {
  LiveReading reading(context.fs);
  return reading.until_not_overtaken([&] {
    const Choice choice = choose_inputs(paths, options, reading, context);
    const PartChoice part = choose_part(choice.saves.back(), options.edits.part, Purpose::kExport, context);
    require_same_configurations(choice, {part}, options, context);
    Average result = average_part(choice, part, options, {}, context).average;
    require_use_for_rank(options, result.rank.has_value());
    return result;
  });
}

Checkpoint note_inputs(Average average, const Observer& observer) {
  std::vector<std::string> chosen;
  chosen.reserve(average.inputs.size());
  for (const Ingredient& input : average.inputs)
    chosen.push_back(base_name(input.path) + (input.score ? text(" ({} {:g})", average.metric, *input.score) : ""));
  observer.note(text("the weights are {} {}", chosen.size() == 1 ? "those of" : "the average of", join(chosen, ", ")));
  return std::move(average.checkpoint);
}

Average average(const std::vector<std::string>& paths, const std::string& output, const AverageOptions& options,
                const SaveOptions& save_options, const Context& context) {
  LiveReading reading(context.fs);
  return reading.until_not_overtaken([&] {
    return write_average(choose_inputs(paths, options, reading, context), output, options, save_options, context);
  });
}

}  // namespace tensorkeep
