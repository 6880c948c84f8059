#include "ops/apply_adapter.h"

#include <map>
#include <set>

#include "conventions/peft_settings.h"
#include "core/numbers.h"
#include "ops/base_index.h"
#include "ops/combine.h"
#include "ops/fit.h"
#include "ops/low_rank.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/select.h"

namespace tensorkeep {
namespace {

void take_values(Tensor& tensor, const Tensor& from) {
  tensor.source = from.source;
  tensor.dtype = from.dtype;
  tensor.shape = from.shape;
}

/// "layers.4.fc" for "layers.3.fc". Empty if it has no number.
std::string in_next_block(const std::string& module) {
  std::vector<std::string> words;
  bool has_counted = false;
  for (const std::string_view word : split(module, '.')) {
    const auto number = has_counted ? std::nullopt : parse_int(word);
    words.push_back(number ? std::to_string(*number + 1) : std::string(word));
    if (number) has_counted = true;
  }
  return has_counted ? join(words, ".") : "";
}

/// They join the base before anything else is applied, as a layer of the adapter may be for one of them.
Checkpoint with_new_weights(Checkpoint base, const Checkpoint& file, const Adapter& adapter) {
  if (std::ranges::none_of(adapter.replacements, &ReplacedWeight::is_new)) return base;
  BaseIndex index(base);
  // The layers show by which prefixes the names differ.
  for (const LoraLayer& layer : adapter.layers) {
    for (const std::string& name : weight_names_of(layer.module)) {
      if (index.find_adapted(name)) break;
    }
  }
  for (const ReplacedWeight& weight : adapter.replacements) {
    if (weight.is_new && !weight.is_copy && !index.find(weight.name))
      base.tensors.emplace_back(file.at(weight.tensor)).name = weight.name;
  }
  return base;
}

class Application {
 public:
  Application(const Checkpoint& base, const Checkpoint& file, const Adapter& adapter)
      : base_(base),
        file_(file),
        adapter_(adapter),
        index_(base),
        transposed_(base, adapter.config),
        own_(file.by_name()),
        result_(base) {
    for (std::size_t i = 0; i < base.tensors.size(); ++i) ties_[base.tensors[i].source].push_back(i);
    result_.path = file.path;
    result_.files = file.files;
  }

  Checkpoint apply() {
    require_known_rows();
    // The layers show by which prefixes the names differ.
    for (const LoraLayer& layer : adapter_.layers) weight_of(layer.module);
    // First what was changed in place, as all that is tied to it changed too.
    for (const bool of_copies : {false, true}) {
      for (const ReplacedWeight& replacement : adapter_.replacements) {
        if (replacement.is_copy == of_copies && replacement.rows.empty() && !replacement.name.empty())
          replace(replacement);
      }
    }
    for (const ReplacedWeight& replacement : adapter_.replacements) {
      if (!replacement.rows.empty()) replace_rows(replacement);
    }
    for (const LoraLayer& layer : adapter_.layers) add_update(layer);
    look_for_further_blocks();
    settle_vocabulary();
    require_fit();
    return std::move(result_);
  }

 private:
  void require_known_rows() const {
    const auto& all = adapter_.replacements;
    const auto unplaced = std::ranges::find(all, "", &ReplacedWeight::name);
    if (unplaced != all.end() && std::ranges::all_of(all, [](const ReplacedWeight& one) { return one.rows.empty(); }))
      fail("{}: nothing says which tokens {} is for\n  hint: load it with PEFT, and save its adapter", file_.path,
           quote(unplaced->tensor));
  }

  void misfit(const Tensor& weight, const Shape& wanted) {
    misfits_.push_back(
        text("{} is {}, but the adapter is for {}", quote(weight.name), to_string(weight.shape), to_string(wanted)));
  }

  void replace(const ReplacedWeight& replacement) {
    const Tensor& own = *own_.at(replacement.tensor);
    const auto place = index_.find(replacement.name);
    if (place && !claimed_.insert(*place).second)
      return misfits_.push_back(
          text("{} and another tensor are both for {}", quote(replacement.name), quote(base_.tensors[*place].name)));
    if (place && replacement.is_frozen && own.shape == base_.tensors[*place].shape) return;
    if (!place && (replacement.is_copy || (replacement.is_frozen && !is_constant_buffer(own)))) {
      result_.tensors.emplace_back(own).name =
          replacement.name.substr(std::min(replacement.outer_length, replacement.name.size() - 1));
      return;
    }
    if (!place) {
      if (!is_constant_buffer(own)) missing_.push_back(replacement.name);
      return;
    }
    Tensor& tensor = result_.tensors[*place];
    // A head may have other labels, and a vocabulary more tokens.
    const bool differs_only_in_rows =
        !own.shape.empty() && !tensor.shape.empty() &&
        std::ranges::equal(std::span(own.shape).subspan(1), std::span(tensor.shape).subspan(1));
    const bool may_grow = replacement.is_copy || replacement.is_new || is_vocabulary_weight(tensor.name);
    if (own.shape != tensor.shape && !(differs_only_in_rows && may_grow)) return misfit(tensor, own.shape);
    if (!replacement.is_copy && !replaced_.contains(*place)) pass_on_to_ties(*place, own);
    const bool is_as_before = replaced_.contains(*place) && have_same_values(tensor, own);
    if (!is_as_before) take_values(tensor, own);
    replaced_.insert(*place);
  }

  /// Not to those that have had a value of their own.
  void pass_on_to_ties(std::size_t place, const Tensor& values) {
    for (const std::size_t tied : ties_[base_.tensors[place].source]) {
      if (replaced_.insert(tied).second) take_values(result_.tensors[tied], values);
    }
  }

  void replace_rows(const ReplacedWeight& replacement) {
    const auto place = index_.find(replacement.name);
    if (!place) return missing_.push_back(replacement.name);
    const Tensor before = result_.tensors[*place];
    const Tensor& own = *own_.at(replacement.tensor);
    const auto [lowest, highest] = std::ranges::minmax(replacement.rows);
    if (before.shape.size() != 2 || own.shape != Shape{std::ssize(replacement.rows), before.shape[1]} || lowest < 0 ||
        highest >= before.shape[0])
      return misfit(before, {highest + 1, own.shape.empty() ? 0 : own.shape.back()});
    std::map<std::int64_t, std::size_t> rows;
    for (std::size_t i = 0; i < replacement.rows.size(); ++i) rows[replacement.rows[i]] = i;
    const SourcePtr old_rows = converted(before.source, before.dtype, DType::kFloat64, before.name);
    const SourcePtr new_rows = converted(own.source, own.dtype, DType::kFloat64, own.name);
    const std::uint64_t width = before.shape[1] * sizeof(double);
    std::vector<SourcePtr> stretches;
    std::uint64_t done = 0;
    for (const auto& [row, own_row] : rows) {
      stretches.push_back(slice(old_rows, done, row * width - done));
      stretches.push_back(slice(new_rows, own_row * width, width));
      done = (row + 1) * width;
    }
    stretches.push_back(slice(old_rows, done, old_rows->size() - done));
    const Tensor after{.dtype = DType::kFloat64, .shape = before.shape, .source = concatenate(std::move(stretches))};
    // What is tied to the embedding follows it, but the embedding does not follow its head.
    const bool is_first_of_tie = ties_[base_.tensors[*place].source].front() == *place;
    for (Tensor& tensor : result_.tensors) {
      if (tensor.name == before.name || (is_first_of_tie && tensor.source == before.source)) take_values(tensor, after);
    }
  }

  std::optional<std::size_t> weight_of(const std::string& module) {
    for (const std::string& name : weight_names_of(module)) {
      if (const auto place = index_.find_adapted(name)) return place;
    }
    return std::nullopt;
  }

  void add_update(const LoraLayer& layer) {
    const auto place = weight_of(layer.module);
    if (!place) return missing_.push_back(layer.module);
    Tensor& weight = result_.tensors[*place];
    if (!updated_.insert(*place).second) return misfits_.push_back(text("two layers are for {}", quote(weight.name)));
    const Tensor& down = *own_.at(layer.down);
    const Tensor& up = *own_.at(layer.up);
    Shape upright = down.shape;
    upright[0] = up.shape[0];
    const Shape turned{upright[1], upright[0]};
    const bool may_be_turned = upright.size() == 2 && weight.shape == turned;
    const bool is_transposed =
        layer.is_embedding || (may_be_turned && (upright != turned || transposed_.includes(weight.name)));
    // A linear layer's factors fit a convolution of one pixel too.
    const bool fits_upright = !weight.shape.empty() && weight.shape[0] == upright[0] &&
                              weight.count() == element_count(upright) &&
                              (weight.shape == upright || weight.shape.size() != upright.size());
    if (!is_float(weight.dtype) || !(is_transposed ? may_be_turned : fits_upright))
      return misfit(weight, is_transposed ? turned : upright);

    const LazyMatrix a = LazyMatrix::of(down);
    const LazyMatrix b = LazyMatrix::of(up);
    const double scale = layer.scale.value_or(1);
    LazyMatrix adapted = is_transposed ? product(a.transposed(), b.transposed(), scale, LazyMatrix::of(weight))
                                       : product(b, a, scale, LazyMatrix::of(weight));
    if (!layer.magnitude.empty()) {
      const Tensor& lengths = *own_.at(layer.magnitude);
      if (std::cmp_not_equal(lengths.count(), b.rows)) return misfit(lengths, {b.rows});
      adapted = with_lengths(adapted, LazyMatrix::of(lengths), is_transposed);
    }
    weight.source = adapted.source;
    weight.dtype = adapted.dtype;
    if (!layer.bias.empty()) add_bias(layer, scale);
  }

  void add_bias(const LoraLayer& layer, double scale) {
    const Tensor& own = *own_.at(layer.bias);
    const auto place = index_.find(layer.module + ".bias");
    if (!place) return misfits_.push_back(text("{} has no bias to take the adapter's", quote(layer.module)));
    Tensor& bias = result_.tensors[*place];
    if (bias.shape != own.shape) return misfit(bias, own.shape);
    Aligned both{bias.name, {{bias.source, bias.dtype, base_.path}, {own.source, own.dtype, file_.path}}};
    bias.source = weighted_sum(std::move(both), DType::kFloat64, {1, scale});
    bias.dtype = DType::kFloat64;
  }

  /// A deeper model of the same width has all of the adapter's layers.
  void look_for_further_blocks() {
    std::set<std::string> adapted;
    for (const LoraLayer& layer : adapter_.layers) adapted.insert(layer.configured_as);
    for (const LoraLayer& layer : adapter_.layers) {
      const std::string next = in_next_block(layer.configured_as);
      if (next.empty() || adapted.contains(next) || !surely_targets(adapter_.config, next)) continue;
      const auto place = weight_of(in_next_block(layer.module));
      const auto own_place = weight_of(layer.module);
      if (place && own_place && !updated_.contains(*place) &&
          base_.tensors[*place].shape == base_.tensors[*own_place].shape)
        return misfits_.push_back(text("it has {}, which the adapter targets but lacks", quote(next)));
    }
  }

  /// No axis before `axis` is longer than 1.
  static void resize_with_zeros(Tensor& tensor, std::size_t axis, std::int64_t length) {
    tensor.shape[axis] = length;
    const std::uint64_t size = byte_size(tensor.dtype, tensor.shape);
    const std::uint64_t kept = std::min(size, tensor.source->size());
    tensor.source = concatenate({slice(tensor.source, 0, kept), repeated_source(std::string(1, '\0'), size - kept)});
  }

  /// If it has grown in one tensor, it must in all.
  void settle_vocabulary() {
    const auto has_grown = [&](std::size_t i) { return result_.tensors[i].shape != base_.tensors[i].shape; };
    const auto grown = std::ranges::find_if(
        replaced_, [&](std::size_t i) { return has_grown(i) && is_vocabulary_weight(base_.tensors[i].name); });
    if (grown == replaced_.end()) return;
    const std::int64_t before = base_.tensors[*grown].shape[0];
    const std::int64_t after = result_.tensors[*grown].shape[0];
    for (std::size_t i = 0; i < base_.tensors.size(); ++i) {
      Tensor& tensor = result_.tensors[i];
      const bool has_old_rows = !tensor.shape.empty() && tensor.shape[0] == before;
      if (is_padded_with_vocabulary(tensor.name) && tensor.shape == Shape{1, before}) {
        resize_with_zeros(tensor, 1, after);
      } else if (has_old_rows && is_unused_language_head(tensor.name, adapter_.config)) {
        resize_with_zeros(tensor, 0, after);
      } else if (has_old_rows && is_vocabulary_weight(tensor.name)) {
        fail<MismatchError>(
            "{}: its vocabulary has {} tokens and the base's {}, but it has not saved {}\n  hint: merge it into the "
            "base as it was after resizing",
            file_.path, after, before, quote(tensor.name));
      }
    }
  }

  void require_fit() const {
    constexpr std::size_t kShown = 4;
    std::string lines;
    if (!missing_.empty()) lines += text("\n  it lacks {}", some_of(missing_, kShown));
    for (std::size_t i = 0; i < std::min(misfits_.size(), kShown); ++i) lines += "\n  " + misfits_[i];
    if (lines.empty()) return;
    const std::string trained_on = adapter_.config["base_model_name_or_path"].str_or("");
    if (!trained_on.empty()) lines += text("\n  the adapter names {} as its base", quote(trained_on));
    if (!missing_.empty()) lines += "\n  hint: if the base has those under other names, give --rename";
    fail<MismatchError>("{} does not fit {}{}", base_.path, file_.path, lines);
  }

  const Checkpoint& base_;
  const Checkpoint& file_;
  const Adapter& adapter_;
  BaseIndex index_;
  const TransposedLayers transposed_;
  /// The places of the base's tensors, by their Sources.
  std::unordered_map<SourcePtr, std::vector<std::size_t>> ties_;
  const std::unordered_map<std::string_view, const Tensor*> own_;
  Checkpoint result_;
  /// Those that the adapter has a tensor for, and those that have changed, also through a tie.
  std::set<std::size_t> claimed_;
  std::set<std::size_t> replaced_;
  std::set<std::size_t> updated_;
  std::vector<std::string> missing_;
  std::vector<std::string> misfits_;
};

}  // namespace

TiedBase::TiedBase(Checkpoint stored, const Value& config, bool needs_head)
    : whole_(std::move(stored)), embedding_(embedding_ties(whole_, config, needs_head)) {
  for (Tie& tie : embedding_.ties) {
    const Tensor first = whole_.at(tie[0]);
    std::erase_if(tie, [&](const std::string& name) {
      const Tensor* tensor = whole_.find(name);
      return tensor && !have_same_values(*tensor, first);
    });
    for (Tensor& tensor : whole_.tensors) {
      if (tensor.source == first.source || std::ranges::count(tie, tensor.name) == 0) continue;
      tensor.source = first.source;
      stored_twice_.push_back(tensor.name);
    }
    for (const std::string& name : tie) {
      if (whole_.find(name)) continue;
      whole_.tensors.emplace_back(first).name = name;
      implied_.push_back(name);
    }
  }
}

Checkpoint TiedBase::tied_alike(Checkpoint model) const {
  const std::vector<std::size_t> ties = whole_.ties();
  for (std::size_t i = 0; i < ties.size(); ++i) {
    const std::string& name = whole_.tensors[i].name;
    const Tensor* first = ties[i] == i ? nullptr : model.find(whole_.tensors[ties[i]].name);
    if (!first) continue;
    Tensor twin = *first;
    twin.name = name;
    if (const Tensor* own = model.find(name); own && !have_same_values(*own, twin)) continue;
    std::erase_if(model.tensors, [&](const Tensor& tensor) { return tensor.name == name; });
    model.tensors.push_back(std::move(twin));
  }
  return model;
}

bool TiedBase::tie_again(Checkpoint& merged) const {
  const auto has_come_apart = [&](const Tie& tie) {
    return std::ranges::any_of(
        tie, [&](const std::string& name) { return !have_same_values(merged.at(name), merged.at(tie[0])); });
  };
  if (embedding_.has_unknown_head) {
    const Tensor& embedding = whole_.at(embedding_.ties[0][0]);
    if (!have_same_values(merged.at(embedding.name), embedding)) {
      fail(
          "{}: its head is tied to {}, which the adapter changes, and we do not know the head's name\n  hint: give a "
          "base that stores its head",
          whole_.path, quote(embedding.name));
    }
  }
  if (std::ranges::none_of(embedding_.ties, has_come_apart)) {
    drop_tensors(merged, [&](const Tensor& tensor) { return std::ranges::count(implied_, tensor.name) > 0; });
    for (Tensor& tensor : merged.tensors) {
      if (std::ranges::count(stored_twice_, tensor.name) > 0) tensor.source = stored_apart(tensor.source);
    }
    return false;
  }
  // The loader will look for each of them, so none may be stored as another.
  for (Tensor& tensor : merged.tensors) {
    const auto has_it = [&](const Tie& tie) { return std::ranges::count(tie, tensor.name) > 0; };
    if (std::ranges::any_of(embedding_.ties, has_it)) tensor.source = stored_apart(tensor.source);
    const bool lacks_leaf = !merged.tree.is_null() && std::ranges::count(implied_, tensor.name) > 0;
    if (lacks_leaf) merged.tree.add(tensor.name, Value::tensor(tensor.name));
  }
  return embedding_.has_setting;
}

Checkpoint apply_adapter(const Checkpoint& base, const Checkpoint& file, const Adapter& adapter) {
  // A base does not show whether an adapter is whole.
  file.require_no_doubt();
  const Checkpoint whole = with_new_weights(base, file, adapter);
  return Application(whole, file, adapter).apply();
}

Checkpoint base_inside(const Checkpoint& state, const Adapter& adapter) {
  Checkpoint base = state;
  base.tensors.clear();
  base.tree = {};
  base.metadata.erase(std::string(kAdapterRecord));
  const auto tensors = state.by_name();
  for (const ReplacedWeight& replacement : adapter.replacements) {
    if (replacement.rows.empty() && !replacement.name.empty())
      base.tensors.emplace_back(*tensors.at(replacement.tensor)).name = replacement.name;
  }
  return base;
}

}  // namespace tensorkeep
