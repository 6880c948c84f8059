#include "tensorkeep/tasks/merge.h"

#include <set>

#include "containers/json.h"
#include "conventions/adapters.h"
#include "conventions/configurations.h"
#include "conventions/file_names.h"
#include "conventions/peft_settings.h"
#include "formats/format.h"
#include "io/paths.h"
#include "ops/adapter_mean.h"
#include "ops/apply_adapter.h"
#include "ops/dequantise.h"
#include "ops/fit.h"
#include "ops/kinship.h"
#include "ops/same_base.h"
#include "saves/agreement.h"
#include "tasks/adapters.h"
#include "tasks/average_inputs.h"
#include "tasks/export.h"
#include "tasks/held_tallies.h"
#include "tasks/locate.h"
#include "tasks/open_save.h"
#include "tasks/output_format.h"
#include "tasks/trained_tokenizer.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/cast.h"
#include "tensorkeep/ops/mean.h"
#include "tensorkeep/ops/statistics.h"

namespace tensorkeep {
namespace {

/// One part of a save, as the model alone.
struct Opened {
  Checkpoint model;
  Adapter adapter;
};

void require_mergeable(const Opened& input) {
  const Adapter& adapter = input.adapter;
  const std::string& path = input.model.path;
  if (!adapter.other_kind.empty())
    fail("{}: it is {}, which we cannot merge\n  hint: use the tool that trained it, as in PEFT's merge_and_unload",
         path, adapter.other_kind);
  if (!adapter.start_that_changes_base.empty() && !adapter.holds_base) {
    fail(
        "{}: it was started by {}, which changes the base\n  hint: save it with PEFT's "
        "path_initial_model_for_weight_conversion, which makes a plain LoRA; or use PEFT's merge_and_unload",
        path, quote(adapter.start_that_changes_base));
  }
  for (const LoraLayer& layer : adapter.layers) {
    if (layer.adapter_name != adapter.layers[0].adapter_name) {
      fail("{}: it holds the adapters {} and {}\n  hint: leave one out, with --drop '.*\\.{}\\b'", path,
           quote(adapter.layers[0].adapter_name), quote(layer.adapter_name), printable(layer.adapter_name));
    }
    if (!layer.scale)
      fail("{}: nothing says what its lora_alpha is\n  hint: give --lora-alpha, or put its {} beside it", path,
           kAdapterConfigFile);
  }
}

/// Under QLoRA, a live model's own base is quantised, and the one that is given takes its place.
void drop_frozen_codes(Opened& input) {
  const auto tensors = input.model.by_name();
  std::set<std::string> dropped;
  std::erase_if(input.adapter.replacements, [&](const ReplacedWeight& weight) {
    const Tensor& tensor = *tensors.at(weight.tensor);
    return weight.is_frozen && (holds_codes(tensor) || tensor.kind == TensorKind::kScale) &&
           dropped.insert(tensor.name).second;
  });
  drop_tensors(input.model, [&](const Tensor& tensor) { return dropped.contains(tensor.name); });
}

/// Its layers for one model of a pipeline.
Adapter share_of_part(Adapter adapter, const Part& part, const Save& base) {
  if (base.parts.size() == 1) return adapter;
  const auto is_for_another = [&](const auto& piece) {
    const auto is_named = [&](const Part& one) { return is_component(piece.component, one.name); };
    if (piece.component.empty() && std::ranges::any_of(base.parts, &Part::is_main)) return !part.is_main;
    if (std::ranges::any_of(base.parts, is_named)) return !is_named(part);
    fail<MismatchError>(
        "{}: it holds {}, and the adapter is not plainly for one of them\n  hint: name that model's own folder",
        base.path, some_of(base.part_names(), 8));
  };
  std::erase_if(adapter.layers, is_for_another);
  std::erase_if(adapter.replacements, is_for_another);
  return adapter;
}

class MergeTask {
 public:
  MergeTask(const std::string& base, const std::vector<std::string>& others, const MergeOptions& options,
            LiveReading& reading, const Context& context)
      : options_(options), context_(context), reading_(reading), folds_own_layers_(others.empty()) {
    if (options.best && options.last) fail("give either --best or --last");
    check_recipe(options.recipe, std::max<std::size_t>(others.size(), 1));
    const bool is_peer = options.recipe.method == MergeMethod::kSlerp;
    if (folds_own_layers_ && is_peer) fail("slerp takes two models");
    base_ = choose(base, folds_own_layers_ || is_peer);
    if (folds_own_layers_) others_ = {base_};
    for (const std::string& other : others) others_.push_back(choose(other, true));
    if ((options.best || options.last) && !has_chosen_)
      fail("--best and --last choose from a run, and none is given beside the base");
  }

  Save& base() { return base_.saves.back(); }

  /// --part may be meant for another input, such as a folder with two adapters.
  std::string base_part_name() const {
    const std::string& wanted = options_.edits.part;
    const auto has_it = [&](const Choice& other) {
      return other.saves.back().parts.size() > 1 && other.saves.back().find_part(wanted);
    };
    return base_.saves.back().parts.size() == 1 && std::ranges::any_of(others_, has_it) ? "" : wanted;
  }

  Checkpoint merge_part(const PartChoice& part) {
    const Value config = configuration_of(base(), *part.part, "config.json", *context_.fs);
    const std::optional<Opened> own = folds_own_layers_ ? std::nullopt : std::optional(open_base(part));
    std::vector<std::vector<Opened>> opened;
    Value adapter_config;
    std::vector<Value> trained_settings;
    for (const Choice& other : others_) {
      opened.push_back(open_others(other, part, own));
      if (const Value& theirs = opened.back().back().adapter.config; !theirs.is_null()) adapter_config = theirs;
      if (base().parts.size() == 1 || part.part->is_main)
        trained_settings.push_back(opened.back().back().adapter.base_settings);
    }
    const Checkpoint stored = own ? own->model : base_within(opened[0].back());
    const TiedBase tied(stored, config, task_has_language_head(adapter_config));
    std::vector<Checkpoint> models;
    models.reserve(opened.size());
    for (const std::vector<Opened>& saves : opened) models.push_back(mean_of(saves, stored, tied, *part.part));

    Checkpoint start = tied.whole();
    if (base_.saves.size() > 1 && !folds_own_layers_)
      start = merge_models(start, {mean_of(open_others(base_, part, own), stored, tied, *part.part)}, {});
    Checkpoint result = merge_models(start, models, options_.recipe, options_.edits.dtype);
    const bool is_untied = tied.tie_again(result);
    if (is_untied) context_.note("untied the head from the embedding, as only one of them has changed so");
    require_whole_classifier(config, result, adapter_config);
    if (!config.is_null()) {
      Value changed = config;
      for (const Value& settings : trained_settings) changed = with_trained_settings(changed, settings, result);
      changed = configuration_after_merge(changed, stored, result, adapter_config, is_untied);
      if (changed != config)
        result.side_files["config.json"] = to_json(changed, {.indent = 2, .python_floats = true}) + "\n";
    }
    result.metadata.erase(kAverageKey);
    result.metadata["tensorkeep.merge"] = provenance();
    return result;
  }

  /// Once all parts have been merged.
  Merge result() const {
    require_use_for_alpha(options_.alpha, has_taken_alpha_);
    Merge merge;
    const std::vector<double>& weights = options_.recipe.weights;
    for (std::size_t i = 0; i < others_.size(); ++i) {
      const double weight = weights.empty() ? 1 : weights[weights.size() - others_.size() + i];
      for (Ingredient input : others_[i].inputs) {
        input.weight = weight / static_cast<double>(others_[i].inputs.size());
        merge.inputs.push_back(std::move(input));
      }
      if (const auto& ranking = others_[i].ranking) merge.metric = ranking->metric;
    }
    return merge;
  }

  std::vector<Save> sources_of_side_files(Checkpoint& model, const std::string& output) {
    Save own = base();
    std::erase_if(own.files, [](const SaveFile& file) { return base_name(file.name) == kAdapterConfigFile; });
    const bool is_one_file = names_a_file(output) && !names_a_folder(output, *context_.fs);
    const std::optional<Save>& trained = tokenizer_ ? tokenizer_ : generation_settings_;
    if (!trained || own.parts.size() > 1 || folds_own_layers_ || is_one_file) return {own};
    return with_trained_tokenizer(own, *trained, model, context_);
  }

 private:
  Choice choose(const std::string& path, bool may_choose) {
    Location location = locate(path, context_, options_.run);
    const bool holds_saves = location.kind == Location::Kind::kRun || location.kind == Location::Kind::kSweep;
    if (may_choose && holds_saves && (options_.best || options_.last)) {
      has_chosen_ = true;
      const AverageOptions how{
          .best = options_.best, .last = options_.last, .criterion = options_.criterion, .run = options_.run};
      return choose_inputs({path}, how, reading_, context_);
    }
    Save save = with_side_files(save_at(std::move(location), context_), *context_.fs);
    return {.inputs = {{save.path}}, .saves = {std::move(save)}};
  }

  Opened open(const Save& save, const PartChoice& part, bool tells_edits) {
    Edits edits = options_.edits;
    edits.part = part.inner_part;
    edits.selection.model_only = true;
    Opened opened{restructure(open_chosen(save, part, !options_.edits.part.empty(), context_), edits,
                              tells_edits ? context_ : context_.without_notes())};
    opened.model.path = save.parts.size() > 1 ? opened.model.path : save.path;
    opened.adapter = adapter_of(save, *part.part, opened.model, options_.alpha, *context_.fs);
    if (!folds_own_layers_) drop_frozen_codes(opened);
    require_plain_numbers(opened.model, "merged");
    if (opened.adapter.takes_given_alpha) has_taken_alpha_ = true;
    return opened;
  }

  static Checkpoint base_within(const Opened& state) {
    if (!state.adapter.holds_base)
      fail(
          "{}: it is no whole model with LoRA layers inside\n  hint: give the base first, and then what is to be "
          "merged into it",
          state.model.path);
    return base_inside(state.model, state.adapter);
  }

  Opened open_base(const PartChoice& part) {
    Opened opened = open(base(), part, !has_edits());
    if (!opened.adapter.holds_base && (!opened.adapter.layers.empty() || !opened.adapter.config.is_null()))
      fail("{}: it is an adapter\n  hint: give the base first, and then what is to be merged into it", base().path);
    return opened;
  }

  /// LoRA layers that the base was published with, and that nobody has trained, are weights like any other.
  static void settle_layers_of_base(const Opened& base, Opened& other) {
    if (!base.adapter.is_present()) return;
    if (needs_adapter_mean({base.model, other.model}, {base.adapter, other.adapter}))
      fail(
          "{}: it has LoRA layers of its own, which {} does not have as they are\n  hint: merge it alone first, which "
          "folds them into its weights",
          base.model.path, other.model.path);
    other.adapter = {};
  }

  std::vector<Opened> open_others(const Choice& choice, const PartChoice& base_part, const std::optional<Opened>& own) {
    std::vector<Opened> all;
    for (const Save& save : choice.saves) {
      const Part* namesake = save.is_folder && base().parts.size() > 1 ? save.find_part(base_part.part->name) : nullptr;
      const bool may_have_part = save.parts.size() > 1 || (base().parts.size() == 1 && !base_part_name().empty());
      const PartChoice part =
          namesake ? PartChoice{namesake, base_part.inner_part}
                   : choose_part(save, may_have_part ? options_.edits.part : "", Purpose::kLook, context_);
      Opened& opened = all.emplace_back(open(save, part, &save == &choice.saves.back() && has_edits()));
      if (own) settle_layers_of_base(*own, opened);
      if (opened.adapter.is_present()) {
        require_mergeable(opened);
        note_guesses(opened);
        take_tokenizer(tokenizer_in(save));
        if (auto settings = generation_settings_in(save)) generation_settings_ = std::move(settings);
        continue;
      }
      // Among several models, none has the say.
      const bool has_the_say = others_.size() == 1 && options_.recipe.method != MergeMethod::kSlerp;
      const bool gives_tokenizer = has_the_say && take_tokenizer(whole_tokenizer_in(save));
      if (has_the_say) generation_settings_ = generation_settings_in(save);
      std::vector<std::string> may_differ =
          gives_tokenizer ? settings_for_loaders(opened.model) : settings_of_padding(opened.model);
      may_differ.insert(may_differ.end(), options_.may_differ.begin(), options_.may_differ.end());
      require_same_configuration(base(), save, {base_part.part->name}, may_differ, context_);
    }
    return all;
  }

  /// Returns whether there is one.
  bool take_tokenizer(const std::optional<Save>& own) {
    if (!own) return false;
    if (tokenizer_) require_same_configuration(*tokenizer_, *own, {}, options_.may_differ, context_);
    tokenizer_ = own;
    return true;
  }

  bool has_edits() const { return !options_.edits.selection.keep.empty() || !options_.edits.selection.drop.empty(); }

  void note_guesses(const Opened& opened) {
    const bool is_fine_tune = opened.adapter.holds_base && !folds_own_layers_ &&
                              std::ranges::none_of(opened.adapter.replacements, &ReplacedWeight::is_frozen);
    if (is_fine_tune && noted_.insert("").second)
      context_.note(
          text("{} is a whole model, and does not say what was frozen, so all its weights count as a fine-tune's",
               opened.model.path));
    const bool is_guessed = opened.adapter.scales == Adapter::Scales::kOfPipeline &&
                            !opened.adapter.takes_given_alpha &&
                            !opened.model.metadata.contains(std::string(kPipelineAdapterRecord));
    if (is_guessed && noted_.insert(opened.model.path).second)
      context_.note(text("{} records no alpha, so its scale is 1, as in diffusers; --lora-alpha gives another",
                         opened.model.path));
  }

  /// PEFT saves none, and what is lost cannot be told from the files.
  void note_lacking_statistics(const Checkpoint& stored, const Opened& input) const {
    const auto is_statistic = [](const Tensor& tensor) { return tensor.kind == TensorKind::kVariance; };
    if (input.model.metadata.contains(std::string(kBaseRecord)) || std::ranges::none_of(stored.tensors, is_statistic) ||
        std::ranges::any_of(input.model.tensors, is_statistic))
      return;
    context_.note(
        text("{} holds no batch-norm statistics, so these are the base's; if the training updated them, its scores "
             "were of another model",
             input.model.path));
  }

  bool may_differ(std::string_view name) const { return std::ranges::count(options_.may_differ, name) > 0; }

  void require_its_own_base(const Checkpoint& given, const Checkpoint& file, const Adapter& adapter) const {
    if (folds_own_layers_ || may_differ("base")) return;
    const std::string weight = weight_of_another_base(given, file, adapter);
    if (weight.empty()) return;
    fail<MismatchError>(
        "{}: it is not the base that {} was trained with, as {} differs\n  hint: give that base; or, to put the "
        "adapter "
        "into this model all the same, give --may-differ 'base'",
        given.path, file.path, quote(weight));
  }

  void require_whole_classifier(const Value& config, const Checkpoint& result, const Value& adapter_config) const {
    const std::string_view lacking = lacking_from_classifier(config, result, adapter_config);
    if (lacking.empty() || may_differ(lacking)) return;
    fail<MismatchError>(
        "neither the base nor the adapter has the classifier's {0}, so a loader would make up another than it was "
        "trained with\n  hint: as the base, save the classifier as the training built it, with the same seed; or, if "
        "the model does not use its {0}, give --may-differ '{0}'",
        lacking);
  }

  /// Under the names of the tied base, and unrounded.
  Checkpoint mean_of(const std::vector<Opened>& saves, const Checkpoint& stored, const TiedBase& tied,
                     const Part& part) {
    std::vector<Checkpoint> models;
    for (const Opened& one : saves) {
      if (one.adapter.is_present()) {
        const Adapter share = share_of_part(one.adapter, part, base());
        models.push_back(apply_adapter(tied.whole(), one.model, share));
        require_its_own_base(tied.whole(), one.model, share);
        if (&one == &saves.back()) note_lacking_statistics(stored, one);
      } else {
        models.push_back(
            tied.tied_alike(fit_to(one.model, stored, &one == &saves.back() ? context_ : context_.without_notes())));
      }
      const bool is_whole = !one.adapter.is_present() || one.adapter.holds_base;
      if (is_whole && &one == &saves.back() && context_.on_note && are_unrelated(stored, models.back())) {
        context_.note(
            text("{}{} and {} are too far apart to have come from one initialisation, so what lies between them "
                 "is noise",
                 kWarning, stored.path, one.model.path));
      }
    }
    return mean_for_merging(tied.whole(), models);
  }

  /// It names no folder above an input's own, as the result may be published.
  std::string provenance() const {
    const Value inputs = Value::list();
    for (const Choice& other : others_) {
      const Value names = Value::list();
      for (const Ingredient& input : other.inputs) names.push_back(base_name(input.path));
      inputs.push_back(names);
    }
    const MergeRecipe& recipe = options_.recipe;
    return to_json(Value::map({{"base", base_name(base_.saves.back().path)},
                               {"inputs", inputs},
                               {"method", name_of(recipe.method)},
                               {"weights", Value::list_of(recipe.weights)},
                               {"density", recipe.density},
                               {"seed", recipe.seed}}));
  }

  const MergeOptions& options_;
  const Context& context_;
  LiveReading& reading_;
  bool folds_own_layers_;
  Choice base_;
  std::vector<Choice> others_;
  bool has_chosen_ = false;
  bool has_taken_alpha_ = false;
  std::optional<Save> tokenizer_;
  std::optional<Save> generation_settings_;
  std::set<std::string> noted_;
};

}  // namespace

Merge merged(const std::string& base, const std::vector<std::string>& others, const MergeOptions& options,
             const Context& context) {
  LiveReading reading(context.fs);
  return reading.until_not_overtaken([&] {
    MergeTask task(base, others, options, reading, context);
    Checkpoint checkpoint = task.merge_part(choose_part(task.base(), task.base_part_name(), Purpose::kExport, context));
    Merge result = task.result();
    result.checkpoint = std::move(checkpoint);
    return result;
  });
}

Merge merge(const std::string& base, const std::vector<std::string>& others, const std::string& output,
            const MergeOptions& options, const SaveOptions& save_options, const Context& context) {
  if (others.empty() && !save_options.like.empty())
    fail("--like would not follow what the adapter has changed\n  hint: name that folder first, as the base");
  LiveReading reading(context.fs);
  return reading.until_not_overtaken([&] {
    HeldTallies held(context);
    MergeTask task(base, others, options, reading, held.context());
    exclude_output(task.base(), output, *context.fs);
    std::vector<PartOutput> outputs;
    SaveOptions settled = save_options;
    for (const PartChoice& part : parts_for_output(task.base(), task.base_part_name(), output, save_options, context)) {
      outputs.push_back({*part.part, task.merge_part(part), !task.base_part_name().empty()});
      if (makes_model_folder(task.base(), *part.part, outputs.back().checkpoint, output, save_options, *context.fs))
        settled = for_model_folder(save_options, output);
    }
    Merge result = task.result();
    const auto main = std::ranges::max_element(outputs, {}, [](const PartOutput& one) { return one.part.is_main; });
    const std::vector<Save> sources = task.sources_of_side_files(main->checkpoint, output);
    result.checkpoint = main->checkpoint;
    result.output = write_export(std::move(outputs), sources, output, settled, held.context());
    held.release();
    return result;
  });
}

}  // namespace tensorkeep
