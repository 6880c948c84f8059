#include "ops/adapter_mean.h"

#include <cmath>
#include <map>

#include "containers/json.h"
#include "conventions/peft_settings.h"
#include "core/views.h"
#include "ops/combine.h"
#include "ops/dequantise.h"
#include "ops/fit.h"
#include "ops/partial_mean.h"
#include "ops/truncate.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/statistics.h"

namespace tensorkeep {
namespace {

using Scales = Adapter::Scales;

/// One input's part in a layer's mean.
struct Term {
  const Checkpoint* input;
  const LoraLayer* layer;
  const Tensor* down;
  const Tensor* up;
  const Tensor* bias;
  const Tensor* alpha;
  /// The input's share, times the layer's scale there.
  double weight;
};

struct LayerMean {
  /// The newest input's, or else the last that has it; with the result's rank and scale.
  LoraLayer layer;
  std::size_t pattern = 0;
  std::vector<Term> terms;
  /// Then the mean of the ups is exact, at the old rank.
  bool shares_down = false;
  std::int64_t exact_rank = 0;

  std::vector<Tensor> tensors;
  double whole = 0;
  double lost = 0;
};

void require_plain_lora(const Checkpoint& input, const Adapter& adapter) {
  if (!adapter.is_present())
    fail<MismatchError>("{}: it is no adapter, but other inputs are\n  hint: `tensorkeep merge` takes both",
                        input.path);
  if (!adapter.other_kind.empty()) {
    fail(
        "{}: it is {}, and the mean of its tensors is not the mean of its updates\n  hint: merge each into its base "
        "with the tool that trained it, and average those; or give --elementwise for that mean all the same",
        input.path, adapter.other_kind);
  }
  if (std::ranges::any_of(adapter.layers, [](const LoraLayer& layer) { return !layer.magnitude.empty(); })) {
    fail(
        "{}: it is a DoRA, and the mean of DoRAs is no adapter\n  hint: `tensorkeep merge BASE RUN --best N` gives the "
        "model with their mean update, as does `merge BASE A B --weights 0.5,0.5`",
        input.path);
  }
}

class AdapterAverager {
 public:
  AdapterAverager(const std::vector<Checkpoint>& inputs, const std::vector<Adapter>& adapters,
                  const MeanOptions& options)
      : inputs_(inputs), adapters_(adapters), options_(options), newest_(adapters.at(options.newest)) {}

  AdapterMean average(const RankChoice& choice) {
    gather_terms();
    choose_ranks(choice);
    require_same_bases();
    choose_scales();
    parallel_for(means_.size(), core_count(), [&](std::size_t i, std::size_t) { make_tensors(means_[i]); });
    std::vector<Tensor> ready;
    for (const LayerMean& mean : means_) ready.insert(ready.end(), mean.tensors.begin(), mean.tensors.end());
    std::vector<std::string> settled;
    for (const Adapter& adapter : adapters_)
      settled.insert(settled.end(), adapter.own_tensors.begin(), adapter.own_tensors.end());
    if (newest_.holds_base) pass_on_frozen_codes(ready, settled);
    AdapterMean result{mean_around(inputs_, options_, ready, settled)};
    record_settings(result.checkpoint);
    summarise(result);
    return result;
  }

 private:
  const Checkpoint& newest_input() const { return inputs_[options_.newest]; }

  /// Under QLoRA the base is quantised, but the same in every input.
  void pass_on_frozen_codes(std::vector<Tensor>& ready, std::vector<std::string>& settled) const {
    std::vector<Tensor> codes;
    std::ranges::copy_if(newest_input().tensors, std::back_inserter(codes), holds_codes);
    for (const Checkpoint& input : inputs_) {
      const auto theirs = input.by_name();
      std::erase_if(codes, [&](const Tensor& one) {
        return !theirs.contains(one.name) || !have_same_values(one, *theirs.at(one.name));
      });
    }
    for (const Tensor& tensor : codes) settled.push_back(ready.emplace_back(tensor).name);
  }

  void gather_terms() {
    const std::vector<double> shares = shares_of(inputs_, options_);
    std::map<std::string, std::size_t> places;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const auto tensors = inputs_[i].by_name();
      const auto named = [&](const std::string& name) { return name.empty() ? nullptr : tensors.at(name); };
      for (const LoraLayer& layer : adapters_[i].layers) {
        const auto [place, is_new] = places.try_emplace(layer.key, means_.size());
        LayerMean& mean = is_new ? means_.emplace_back() : means_[place->second];
        if (is_new || mean.terms[mean.pattern].input != &newest_input()) {
          mean.layer = layer;
          mean.pattern = mean.terms.size();
        }
        mean.terms.push_back({&inputs_[i], &layer, named(layer.down), named(layer.up), named(layer.bias),
                              named(layer.alpha), shares[i] * layer.scale.value_or(1)});
      }
    }
    for (const LayerMean& mean : means_) require_alike(mean);
    has_new_layers_ = means_.size() > newest_.layers.size();
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (!has_new_layers_ || adapters_[i].spelling == newest_.spelling) continue;
      fail<MismatchError>(
          "{}: it names its layers in another way than {}, with {} for {}\n  hint: `tensorkeep merge` takes both",
          inputs_[i].path, newest_input().path, quote(adapters_[i].spelling), quote(newest_.spelling));
    }
  }

  void require_alike(const LayerMean& mean) const {
    const Term& pattern = mean.terms[mean.pattern];
    const auto updated = [](const Term& term) {
      Shape shape = term.down->shape;
      shape[0] = term.up->shape[0];
      return shape;
    };
    const bool may_be_lacking =
        newest_.scales != Scales::kUnknown && !newest_.holds_base && !contains(pattern.down->name, "/");
    if (mean.terms.size() < inputs_.size() && !may_be_lacking)
      fail<MismatchError>("{}: it adapts {}, and not all the inputs do", pattern.input->path, quote(mean.layer.module));
    for (const Term& term : mean.terms) {
      if (updated(term) != updated(pattern) || !term.bias != !pattern.bias) {
        fail<MismatchError>("{}: it adapts {} as {}{}, but {} as {}{}", term.input->path, quote(mean.layer.module),
                            to_string(updated(term)), term.bias ? " with a bias" : "", pattern.input->path,
                            to_string(updated(pattern)), pattern.bias ? " with a bias" : "");
      }
      const bool is_comparable = term.layer->scale
                                     ? pattern.layer->scale.has_value()
                                     : !pattern.layer->scale && term.layer->trained_rank == pattern.layer->trained_rank;
      if (is_comparable) continue;
      fail("{}: nothing says what its alpha is, and it need not be that of {}\n  hint: give --lora-alpha",
           (term.layer->scale ? pattern : term).input->path, (term.layer->scale ? term : pattern).input->path);
    }
  }

  void choose_ranks(const RankChoice& choice) {
    for (LayerMean& mean : means_) {
      const Term& pattern = mean.terms[mean.pattern];
      mean.shares_down = std::ranges::all_of(
          mean.terms, [&](const Term& term) { return have_same_values(*term.down, *pattern.down); });
      for (const Term& term : mean.terms) mean.exact_rank += term.layer->rank;
      if (mean.shares_down) mean.exact_rank = pattern.layer->rank;
      if (!choice.keeps_ranks) mean.layer.rank = choice.rank.value_or(mean.exact_rank);
      if (mean.layer.rank != pattern.layer->rank) has_new_ranks_ = true;
    }
  }

  bool keeps_settings() const { return !has_new_layers_ && !has_new_ranks_; }

  /// What PiSSA and its like take out of the base depends on the rank.
  void require_same_bases() const {
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const std::string& start = adapters_[i].start_that_changes_base;
      if (start.empty() || adapters_[i].holds_base) continue;
      const auto is_built_alike = [&](const Adapter& other) {
        return other.start_that_changes_base == start &&
               std::ranges::equal(other.layers, adapters_[i].layers, [](const LoraLayer& a, const LoraLayer& b) {
                 return a.key == b.key && a.rank == b.rank && a.scale == b.scale;
               });
      };
      const bool are_alike = std::ranges::all_of(adapters_, is_built_alike);
      if (are_alike && keeps_settings()) continue;
      fail(
          "{}: it was started by {}, which changes the base according to the rank\n  hint: {}save each with PEFT's "
          "path_initial_model_for_weight_conversion, which makes a plain LoRA",
          inputs_[i].path, quote(start), are_alike ? text("give --rank {}, or ", adapters_[i].layers[0].rank) : "");
    }
  }

  /// The result keeps the newest input's scale wherever its files can say so.
  void choose_scales() {
    const bool is_configured = newest_.scales == Scales::kConfigured;
    const double usual = is_configured ? LoraSettings(newest_.config).usual_scale() : 1;
    for (LayerMean& mean : means_) {
      const bool can_keep = !mean.layer.alpha.empty() || (keeps_settings() && !newest_.takes_given_alpha) ||
                            newest_.scales == Scales::kUnknown;
      if (!can_keep) mean.layer.scale = usual;
      if (mean.layer.scale == 0) fail("{}: the alpha of {} is 0", newest_input().path, quote(mean.layer.module));
    }
  }

  /// Scaling a factor in 16 bits would lose more than the mean may.
  DType dtype_for(const Tensor& pattern) const {
    if (options_.dtype) return *options_.dtype;
    return has_new_ranks_ && size_of(pattern.dtype) < 4 ? DType::kFloat32 : pattern.dtype;
  }

  static Operand operand_of(const Term& term, const Tensor& tensor) {
    return {tensor.source, tensor.dtype, term.input->path};
  }

  /// Of the terms' tensors of one kind, weighted for the result's scale.
  static SourcePtr sum_of(const LayerMean& mean, std::span<const Term> terms, const Tensor* Term::* which) {
    Aligned operands{(terms[0].*which)->name};
    std::vector<double> weights;
    for (const Term& term : terms) {
      operands.operands.push_back(operand_of(term, *(term.*which)));
      weights.push_back(term.weight / mean.layer.scale.value_or(1));
    }
    return weighted_sum(std::move(operands), DType::kFloat64, std::move(weights));
  }

  /// The downs one below another, and the ups side by side. Zeros fill them up to a rank that is higher than needed.
  static std::pair<LazyMatrix, LazyMatrix> stacked(const LayerMean& mean) {
    const Term& pattern = mean.terms[mean.pattern];
    const std::int64_t outputs = pattern.up->shape[0];
    const std::int64_t inputs = LazyMatrix::of(*pattern.down).columns;
    const std::int64_t rank = std::max(mean.exact_rank, mean.layer.rank);
    const auto zeros = [&](std::int64_t length) {
      return repeated_source(std::string(1, '\0'), byte_size(DType::kFloat64, {rank - mean.exact_rank, length}));
    };
    std::vector<SourcePtr> downs;
    std::vector<Piece> ups;
    std::int64_t filled = 0;
    const std::size_t at_once = mean.shares_down ? mean.terms.size() : 1;
    for (std::size_t first = 0; first < mean.terms.size(); first += at_once) {
      const Term& term = mean.terms[first];
      downs.push_back(weighted_sum({term.down->name, {operand_of(term, *term.down)}}, DType::kFloat64, {1}));
      ups.push_back({{0, filled}, {outputs, term.layer->rank}, sum_of(mean, {&term, at_once}, &Term::up)});
      filled += term.layer->rank;
    }
    downs.push_back(zeros(inputs));
    ups.push_back({{0, filled}, {outputs, rank - filled}, zeros(outputs)});
    return {{assemble(std::move(ups), sizeof(double), {outputs, rank}), DType::kFloat64, outputs, rank},
            {concatenate(std::move(downs)), DType::kFloat64, rank, inputs}};
  }

  void make_tensors(LayerMean& mean) const {
    const Term& pattern = mean.terms[mean.pattern];
    const auto add = [&](const Tensor& like, SourcePtr values, DType dtype) -> Tensor& {
      Tensor& tensor = mean.tensors.emplace_back(like);
      tensor.dtype = dtype;
      tensor.source =
          weighted_sum({like.name, {{std::move(values), DType::kFloat64, pattern.input->path}}}, dtype, {1});
      tensor.view.reset();
      return tensor;
    };
    const double scale = mean.layer.scale.value_or(1);
    auto [up, down] = stacked(mean);
    if (mean.layer.rank < mean.exact_rank) {
      const Truncation truncation = truncate_product(up, down, mean.layer.rank);
      up = truncation.left;
      down = truncation.right;
      mean.whole = scale * scale * truncation.whole;
      mean.lost = scale * scale * truncation.lost;
    }
    add(*pattern.down, down.source, dtype_for(*pattern.down)).shape[0] = mean.layer.rank;
    add(*pattern.up, up.source, dtype_for(*pattern.up)).shape[1] = mean.layer.rank;
    if (pattern.bias) add(*pattern.bias, sum_of(mean, mean.terms, &Term::bias), dtype_for(*pattern.bias));
    if (pattern.alpha)
      add(*pattern.alpha, LazyMatrix::of({scale * static_cast<double>(mean.layer.rank)}, 1, 1).source, DType::kFloat32);
  }

  static void add_to_record(Checkpoint& result, std::string_view key, const Value& value) {
    std::string& recorded = result.metadata[std::string(kAdapterRecord)];
    const Value record = recorded.empty() ? Value::map() : parse_json(recorded);
    record.set(key, value);
    recorded = to_json(record);
  }

  void record_settings(Checkpoint& result) const {
    std::vector<LoraLayer> layers(means_.size());
    std::ranges::transform(means_, layers.begin(), &LayerMean::layer);
    if (!keeps_settings()) result.metadata.erase(std::string(kPipelineAdapterRecord));
    if (newest_.scales == Scales::kUnknown && has_new_ranks_) {
      const Value ranks = Value::map();
      for (const LoraLayer& layer : layers) ranks.add(layer.configured_as, layer.trained_rank);
      add_to_record(result, "trained_ranks", ranks);
    }
    if (newest_.scales != Scales::kConfigured) return;
    const Value config = keeps_settings() ? newest_.config : configured_for(newest_.config, layers, has_new_layers_);
    add_to_record(result, "config", config);
    if (!keeps_settings() && layers[0].adapter_name.empty())
      result.side_files[std::string(kAdapterConfigFile)] = to_json(config, {.indent = 2}) + "\n";
  }

  void summarise(AdapterMean& result) const {
    const auto rank_of = [](const LayerMean& mean) { return mean.layer.rank; };
    const auto share_lost = [](const LayerMean& mean) { return mean.lost > 0 ? std::sqrt(mean.lost / mean.whole) : 0; };
    LayerMean all;
    for (const LayerMean& mean : means_) {
      all.whole += mean.whole;
      all.lost += mean.lost;
    }
    result.rank = rank_of(*std::ranges::max_element(means_, {}, rank_of));
    result.error = share_lost(all);
    const std::int64_t lowest = rank_of(*std::ranges::min_element(means_, {}, rank_of));
    const std::string ranks =
        lowest == result.rank ? text("rank {}", lowest) : text("ranks {} to {}", lowest, result.rank);
    const LayerMean& worst = *std::ranges::max_element(means_, {}, share_lost);
    result.summary = all.whole == 0
                         ? text("the LoRA's mean update is exact, at {}", ranks)
                         : text("at {}, the LoRA is {:.3g}% off the mean update; most in {}, by {:.3g}%", ranks,
                                100 * result.error, quote(worst.layer.module), 100 * share_lost(worst));
    if (has_new_ranks_ && newest_.scales == Scales::kUnknown) {
      result.summary += text(
          "\n  hint: a model that loads it must keep the scale, and so multiply alpha as the rank has been; `merge` "
          "takes the training's alpha; --rank {} fits the model as it was built",
          newest_.layers[0].rank);
    }
  }

  const std::vector<Checkpoint>& inputs_;
  const std::vector<Adapter>& adapters_;
  const MeanOptions& options_;
  const Adapter& newest_;
  std::vector<LayerMean> means_;
  bool has_new_layers_ = false;
  bool has_new_ranks_ = false;
};

}  // namespace

bool needs_adapter_mean(const std::vector<Checkpoint>& inputs, const std::vector<Adapter>& adapters) {
  const auto is_plain = [](const Adapter& adapter) { return !adapter.is_present() || adapter.is_linear; };
  if (std::ranges::all_of(adapters, is_plain)) return false;
  // Layers that nobody has trained, such as those that a model was published with, are their own mean.
  const auto tensors = inputs[0].by_name();
  for (std::size_t i = 1; i < inputs.size(); ++i) {
    const auto scale_of = [](const LoraLayer& layer) { return layer.scale; };
    if (adapters[i].own_tensors != adapters[0].own_tensors || adapters[0].own_tensors.empty() ||
        !std::ranges::equal(adapters[i].layers, adapters[0].layers, {}, scale_of, scale_of))
      return true;
    const auto others = inputs[i].by_name();
    for (const std::string& name : adapters[0].own_tensors) {
      if (!have_same_values(*tensors.at(name), *others.at(name))) return true;
    }
  }
  return false;
}

AdapterMean mean_of_adapters(const std::vector<Checkpoint>& inputs, const std::vector<Adapter>& adapters,
                             const MeanOptions& options, const RankChoice& choice) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require_full_weights(inputs[i], "averaged");
    require_plain_lora(inputs[i], adapters[i]);
  }
  return AdapterAverager(inputs, adapters, options).average(choice);
}

}  // namespace tensorkeep
