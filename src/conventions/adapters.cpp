#include "conventions/adapters.h"

#include <cmath>
#include <map>
#include <set>

#include "containers/json.h"
#include "conventions/adapter_names.h"
#include "conventions/peft_settings.h"
#include "conventions/wrappers.h"
#include "core/numbers.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using namespace adapter_names;

Value record_in(const Checkpoint& checkpoint, std::string_view key) {
  const auto found = checkpoint.metadata.find(std::string(key));
  if (found == checkpoint.metadata.end()) return {};
  return with_context(key, [&] { return parse_json(found->second); });
}

/// What a run has recorded of a live adapted model.
class LiveNames {
 public:
  explicit LiveNames(const Value& record)
      : root_(record["root"].is_null() ? "" : without_wrappers(record["root"].str())) {
    for (const Value& name : record["trained"].items()) trained_.insert(without_inner_wrappers(name.str()));
  }

  /// Its name in the adapted model. Nothing if it lies outside that.
  std::optional<std::string> name_of(std::string_view stored_name) const {
    const std::string stored = without_wrappers(stored_name);
    if (root_.empty() || !stored.starts_with(root_)) return std::nullopt;
    return stored.substr(root_.size());
  }

  /// Running statistics change although nothing trains them.
  bool is_frozen(const Tensor& tensor) const {
    const auto name = name_of(tensor.stored_name);
    return name && !trained_.contains(*name) && !contains(*name, ".running_");
  }

 private:
  std::string root_;
  std::set<std::string> trained_;
};

class AdapterFinder {
 public:
  AdapterFinder(const Checkpoint& checkpoint, const Value& config)
      : checkpoint_(checkpoint),
        tensors_(checkpoint.by_name()),
        record_(record_in(checkpoint, kAdapterRecord)),
        live_(record_) {
    adapter_.config = config["peft_type"].is_null() ? record_["config"] : config;
    for (const auto& [layer, rank] : record_["trained_ranks"].entries()) trained_ranks_[layer.str()] = rank.integer();
  }

  Adapter find(std::optional<double> alpha) {
    for (const Tensor& tensor : checkpoint_.tensors) {
      if (const auto down = tensor.role == Role::kModel ? as_down_factor(tensor.name) : std::nullopt)
        add_layer(tensor, *down);
    }
    for (const Tensor& tensor : checkpoint_.tensors) {
      if (tensor.role == Role::kModel && !own_.contains(tensor.name)) look_for_other_kind(tensor);
    }
    for (LoraLayer& layer : adapter_.layers) layer.module = module_of(without_base_layers(layer.module));
    if (!adapter_.config.is_null()) decide_kind(adapter_.config, adapter_);
    if (!adapter_.is_present()) return {};
    if (record_["is_merged"].truthy()) adapter_.other_kind = "LoRA that was saved while merged into its base";
    decide_whether_it_holds_base();
    is_of_pipeline_ = adapter_.config.is_null() && !adapter_.holds_base &&
                      std::ranges::all_of(adapter_.layers, [](const LoraLayer& layer) {
                        return layer.adapter_name.empty() && !contains(layer.key, kPeftRoot) &&
                               !component_of_name(layer.module).first.empty();
                      });
    for (LoraLayer& layer : adapter_.layers) {
      layer.component = take_component(layer.module);
      take_component(layer.configured_as);
    }
    if (adapter_.other_kind.empty()) {
      decide_scales(alpha);
      add_replacements();
    }
    adapter_.own_tensors.assign(own_.begin(), own_.end());
    return std::move(adapter_);
  }

 private:
  const Tensor* tensor_named(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : found->second;
  }

  /// The first of these that there is. Empty if there is none.
  std::string claim(std::initializer_list<std::string> names) {
    for (const std::string& name : names) {
      if (tensor_named(name)) return *own_.insert(name).first;
    }
    return "";
  }

  std::string within_adapted_model(const std::string& stored) const {
    return unwrapped(live_.name_of(stored).value_or(std::string(after_peft_root(stored))));
  }

  /// An attention's "out_proj" has the settings of the attention.
  std::string configured_name_of(const std::string& stem) const {
    return without_suffix(module_of(within_adapted_model(stem)), ".base_layer.out_proj");
  }

  /// PEFT keeps an adapted layer's own weights under that word. Elsewhere it may be a layer's name.
  std::string without_base_layers(const std::string& name) const {
    constexpr std::string_view kWord = "base_layer.";
    std::string plain = name;
    for (std::size_t at = name.rfind(kWord); at != std::string::npos;
         at = at == 0 ? std::string::npos : name.rfind(kWord, at - 1)) {
      const std::string_view owner = std::string_view(name).substr(0, at);
      if (adapted_.contains(owner) || owner.ends_with(".token_adapter.")) plain.erase(at, kWord.size());
    }
    return plain;
  }

  void add_layer(const Tensor& down, const FactorName& name) {
    const Tensor* up = tensor_named(name.with(name.words->up, name.ending));
    if (!up) return;
    const bool have_a_product = down.shape.size() > 1 && up->shape.size() > 1 && down.shape[0] == up->shape[1] &&
                                up->count() == element_count({up->shape[0], up->shape[1]}) && is_float(down.dtype) &&
                                is_float(up->dtype) && down.count() > 0 && up->count() > 0;
    if (!have_a_product) return;
    const auto stored = as_down_factor(down.stored_name);
    LoraLayer layer{.key = name.stem + name.adapter_name,
                    .module = unwrapped(name.stem),
                    .configured_as = configured_name_of(stored ? stored->stem : name.stem),
                    .adapter_name = name.adapter_name,
                    .down = claim({down.name}),
                    .up = claim({up->name}),
                    .bias = claim({name.with(name.words->up, ".bias")}),
                    .magnitude = claim({name.with("lora_magnitude_vector", ".weight"),
                                        name.with("lora_magnitude_vector", ""), name.stem + "magnitude"}),
                    .is_embedding = contains(name.words->down, "embedding"),
                    .rank = down.shape[0]};
    const Tensor* alpha = tensor_named(name.stem + "alpha");
    if (alpha && alpha->count() == 1 && can_widen(alpha->dtype) && adapter_.config.is_null())
      layer.alpha = claim({alpha->name});
    const auto trained = trained_ranks_.find(layer.configured_as);
    layer.trained_rank = trained == trained_ranks_.end() ? layer.rank : trained->second;
    if (adapter_.layers.empty()) adapter_.spelling = replace_all(name.words->down, "_embedding", "");
    adapted_.insert(layer.module);
    adapter_.layers.push_back(std::move(layer));
  }

  void look_for_other_kind(const Tensor& tensor) {
    if (is_only_for_training(tensor.name)) return;
    if (const std::string_view kind = other_adapter_in(tensor.name); !kind.empty()) {
      adapter_.other_kind = kind;
      own_.insert(tensor.name);
    } else if (tensor.shape.size() > 1 && (is_named_like_factor(tensor.name) || as_down_factor(tensor.name))) {
      if (adapter_.other_kind.empty())
        adapter_.other_kind = text("LoRA in a form that we do not know ({})", quote(tensor.name));
      own_.insert(tensor.name);
    }
  }

  /// An adapter's own file has at most the weights of embeddings and heads, which a live model has for every layer.
  void decide_whether_it_holds_base() {
    const auto has_its_weight = [&](const LoraLayer& layer) {
      const std::string stem = layer.key.substr(0, layer.key.size() - layer.adapter_name.size());
      return tensor_named(stem + "base_layer.weight") || tensor_named(stem + "base_layer.in_proj_weight") ||
             tensor_named(stem + "weight");
    };
    const auto is_live = [&](const LoraLayer& layer) { return !layer.adapter_name.empty(); };
    const auto& layers = adapter_.layers;
    adapter_.holds_base = !layers.empty() && std::ranges::all_of(layers, has_its_weight) &&
                          (adapter_.config.is_null() || std::ranges::all_of(layers, is_live));
  }

  std::string take_component(std::string& name) const {
    if (!is_of_pipeline_) return "";
    const auto [start, parts] = component_of_name(name);
    name.erase(0, start.size());
    return std::string(parts);
  }

  void decide_scales(std::optional<double> alpha) {
    using Scales = Adapter::Scales;
    const auto has_alpha = [](const LoraLayer& layer) { return !layer.alpha.empty(); };
    if (!adapter_.config.is_null()) {
      adapter_.scales = Scales::kConfigured;
    } else if (std::ranges::any_of(adapter_.layers, has_alpha)) {
      adapter_.scales = Scales::kInTensors;
    } else if (is_of_pipeline_ || checkpoint_.metadata.contains(std::string(kPipelineAdapterRecord))) {
      adapter_.scales = Scales::kOfPipeline;
    }
    for (LoraLayer& layer : adapter_.layers) {
      const auto rank = static_cast<double>(layer.rank);
      if (const LoraSettings* settings = settings_for(layer.component)) {
        layer.scale = configured_scale(*settings, layer);
      } else if (has_alpha(layer)) {
        layer.scale = number_in(*tensor_named(layer.alpha)) / rank;
      } else if (alpha) {
        layer.scale = *alpha / static_cast<double>(layer.trained_rank);
        adapter_.takes_given_alpha = true;
      } else if (adapter_.scales != Scales::kUnknown) {
        layer.scale = 1;
      }
      if (!std::isfinite(layer.scale.value_or(1))) fail("the scale of {} is no number", quote(layer.module));
    }
  }

  /// Null if there are none.
  const LoraSettings* settings_for(const std::string& component) {
    const auto [known, is_new] = settings_.try_emplace(component);
    if (is_new) {
      Value config = adapter_.config;
      if (config.is_null()) config = settings_of_component(record_in(checkpoint_, kPipelineAdapterRecord), component);
      if (!config.is_null()) known->second = with_context("its configuration", [&] { return LoraSettings(config); });
    }
    return known->second ? &*known->second : nullptr;
  }

  static double configured_scale(const LoraSettings& settings, const LoraLayer& layer) {
    const std::int64_t rank = settings.rank_of(layer.configured_as);
    if (rank != layer.rank) {
      fail<MismatchError>("{} has rank {}, but its configuration says {}\n  hint: they are not of one adapter",
                          quote(layer.module), layer.rank, rank);
    }
    return settings.scale_of(layer.configured_as);
  }

  static double number_in(const Tensor& tensor) {
    double number = 0;
    widen(tensor.dtype, bytes_of(read_all(*tensor.source)).data(), 1, &number);
    return number;
  }

  void add_replacements() {
    std::set<std::string> adapter_names{"default"};
    for (const LoraLayer& layer : adapter_.layers) adapter_names.insert(layer.adapter_name);
    std::set<std::string> new_names;
    const Value base_record = record_in(checkpoint_, kBaseRecord);
    adapter_.base_settings = base_record["settings"];
    for (const Value& name : base_record["new"].items()) new_names.insert(unwrapped(name.str()));
    std::set<std::string> replaced;
    const bool has_untouched_base = adapter_.holds_base && adapter_.start_that_changes_base.empty();
    // A file may have a saved module's tensor under its plain name, and again under its wrapper's.
    for (const bool takes_wrapped : {false, true}) {
      for (const Tensor& tensor : checkpoint_.tensors) {
        if (tensor.role != Role::kModel || own_.contains(tensor.name) || is_only_for_training(tensor.name)) continue;
        std::string name = without_base_layers(unwrapped(tensor.name));
        const bool is_wrapped = contains(name, ".modules_to_save.");
        if (contains(name, ".original_module.") || is_wrapped != takes_wrapped) continue;
        for (const std::string& adapter_name : adapter_names)
          name = without_word(name, text("modules_to_save.{}", adapter_name));
        ReplacedWeight replacement{.tensor = tensor.name, .name = without_word(name, "modules_to_save")};
        replacement.outer_length = unwrapped(tensor.name).size() - within_adapted_model(tensor.name).size();
        replacement.component = take_component(replacement.name);
        replacement.is_copy = is_wrapped || is_in_saved_module(adapter_.config, replacement.name);
        replacement.is_new = new_names.contains(replacement.name);
        find_rows(replacement);
        replacement.is_frozen =
            has_untouched_base && !replacement.is_copy && replacement.rows.empty() && live_.is_frozen(tensor);
        const bool is_new = replaced.insert(replacement.component + replacement.name).second;
        if (is_wrapped && !is_new) continue;
        adapter_.replacements.push_back(std::move(replacement));
      }
    }
  }

  /// As in "embed_tokens.token_adapter.trainable_tokens_delta".
  void find_rows(ReplacedWeight& replacement) const {
    replacement.name = without_word(replacement.name, "token_adapter");
    const std::size_t word = replacement.name.find(".trainable_tokens_delta");
    if (word == std::string::npos) return;
    const std::string module = replacement.name.substr(0, word);
    replacement.name = module + ".weight";
    replacement.rows = trained_rows(adapter_.config, module);
    // Such a head is tied to the embedding, and follows it.
    if (replacement.rows.empty()) replacement.name.clear();
  }

  const Checkpoint& checkpoint_;
  const std::unordered_map<std::string_view, const Tensor*> tensors_;
  const Value record_;
  const LiveNames live_;
  /// The layers' stems, unwrapped.
  std::set<std::string, std::less<>> adapted_;
  std::map<std::string, std::int64_t> trained_ranks_;
  Adapter adapter_;
  std::set<std::string> own_;
  bool is_of_pipeline_ = false;
  /// By component.
  std::map<std::string, std::optional<LoraSettings>> settings_;
};

}  // namespace

bool names_adapter(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.tensors, [](const Tensor& tensor) {
    return tensor.role == Role::kModel &&
           (as_down_factor(tensor.name) || is_named_like_factor(tensor.name) || !other_adapter_in(tensor.name).empty());
  });
}

Adapter find_adapter(const Checkpoint& checkpoint, const Value& config, std::optional<double> alpha) {
  if (config.is_null() && !checkpoint.metadata.contains(std::string(kAdapterRecord)) && !names_adapter(checkpoint))
    return {};
  return with_context(checkpoint.path, [&] { return AdapterFinder(checkpoint, config).find(alpha); });
}

bool is_component(std::string_view component, std::string_view part) {
  return std::ranges::count(split(component, ' '), part) > 0;
}

bool can_give_adapter_file(const Checkpoint& model) { return !record_in(model, kAdapterRecord)["root"].is_null(); }

std::optional<Checkpoint> as_adapter_file(const Checkpoint& model, const std::vector<std::string>& also_kept) {
  const Value record = record_in(model, kAdapterRecord);
  if (record["root"].is_null()) return std::nullopt;
  const Adapter adapter = find_adapter(model, {});
  if (adapter.layers.empty() || !adapter.other_kind.empty() || !adapter.start_that_changes_base.empty())
    return std::nullopt;
  const LiveNames names(record);
  const std::string& adapter_name = adapter.layers[0].adapter_name;
  std::set<std::string> kept(adapter.own_tensors.begin(), adapter.own_tensors.end());
  kept.insert(also_kept.begin(), also_kept.end());

  Checkpoint file = model;
  file.tensors.clear();
  file.tree = {};
  for (const Tensor& tensor : model.tensors) {
    const std::string live = names.name_of(tensor.stored_name).value_or("");
    if (live.empty()) return std::nullopt;
    const std::string saved = without_word(live, "modules_to_save." + adapter_name);
    if (contains(live, ".original_module.")) continue;
    if (saved == live && !kept.contains(tensor.name) && names.is_frozen(tensor)) continue;
    static const Pattern kOfAdapter(R"((.*\.(?:lora_\w+|trainable_tokens_delta))\.[^.]+(\.weight|\.bias|)$)");
    const auto parts = kOfAdapter.match(saved);
    const bool drops_ending = contains(saved, ".lora_magnitude_vector.");
    Tensor& added = file.tensors.emplace_back(tensor);
    added.name = text("{}{}{}", kPeftRoot, parts ? (*parts)[1] : saved, parts && !drops_ending ? (*parts)[2] : "");
    added.view.reset();
  }
  file.metadata.erase(std::string(kAdapterRecord));
  file.side_files[std::string(kAdapterConfigFile)] = to_json(adapter.config, {.indent = 2}) + "\n";
  return file;
}

}  // namespace tensorkeep
