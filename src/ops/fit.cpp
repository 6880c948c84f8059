#include "ops/fit.h"

#include <set>

#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "conventions/wrappers.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kNamesInMisfit = 6;

/// What stands before the names that the two models share.
struct Prefixes {
  std::string ours;
  std::string theirs;

  auto operator<=>(const Prefixes&) const = default;

  std::string our_name_for(const std::string& name) const {
    return name.starts_with(theirs) ? ours + name.substr(theirs.size()) : "";
  }
};

/// The length of the whole dotted words that both end in.
std::size_t shared_ending(std::string_view a, std::string_view b) {
  std::size_t length = std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin();
  const auto starts_word = [&](std::string_view name) {
    return length == name.size() || name[name.size() - length - 1] == '.';
  };
  while (length > 0 && !(starts_word(a) && starts_word(b))) --length;
  return length;
}

/// Those under which the most names are found. The longest name is the least likely to recur.
Prefixes find_prefixes(const Checkpoint& model, const Checkpoint& like) {
  const auto telling = [](const Tensor& tensor) { return tensor.kind == TensorKind::kWeight ? tensor.name.size() : 0; };
  const std::string& probe = std::ranges::max_element(like.tensors, {}, telling)->name;
  std::set<Prefixes> candidates;
  std::size_t longest = 1;
  for (const Tensor& tensor : model.tensors) {
    const std::size_t length = shared_ending(tensor.name, probe);
    if (length < longest) continue;
    if (std::exchange(longest, length) < length) candidates.clear();
    candidates.insert({tensor.name.substr(0, tensor.name.size() - length), probe.substr(0, probe.size() - length)});
  }
  const auto ours = model.by_name();
  const auto found_under = [&](const Prefixes& prefixes) {
    return std::ranges::count_if(
        like.tensors, [&](const Tensor& tensor) { return ours.contains(prefixes.our_name_for(tensor.name)); });
  };
  if (candidates.empty()) return {};
  const Prefixes& best = *std::ranges::max_element(candidates, {}, found_under);
  return found_under(best) > found_under({}) ? best : Prefixes();
}

class Fitter {
 public:
  Fitter(const Checkpoint& model, const Checkpoint& like)
      : model_(model), like_(like), ours_(model.by_name()), prefixes_(find_prefixes(model, like)) {}

  std::vector<Tensor> fit(const Observer& observer) {
    const std::vector<std::size_t> ties = like_.ties();
    std::vector<const Tensor*> by_tie(ties.size());
    for (std::size_t i = 0; i < ties.size(); ++i) {
      if (const Tensor* ours = counterpart_of(like_.tensors[i]); ours && !by_tie[ties[i]]) by_tie[ties[i]] = ours;
    }
    for (std::size_t i = 0; i < ties.size(); ++i) {
      const Tensor* ours = counterpart_of(like_.tensors[i]);
      if (ours) taken_.insert(ours);
      if (ties[i] == i) {
        add(by_tie[i], like_.tensors[i]);
      } else if (ours && !have_same_values(*ours, *by_tie[ties[i]])) {
        untied_.push_back(like_.tensors[i].name);
      }
    }
    for (const Tensor& tensor : model_.tensors) {
      if (!taken_.contains(&tensor)) pass_over(tensor);
    }
    require_fit();
    if (prefixes_ != Prefixes())
      observer.note(text("renamed the start {} to {}", quote(prefixes_.ours), quote(prefixes_.theirs)));
    if (!borrowed_.empty()) observer.note(text("took buffers from {}: {}", like_.path, some_of(borrowed_)));
    if (!dropped_.empty()) observer.note(text("left out buffers that {} lacks: {}", like_.path, some_of(dropped_)));
    observer.tally("left out as tied", "tensor", copies_);
    return std::move(fitted_);
  }

 private:
  const Tensor* counterpart_of(const Tensor& theirs) const {
    auto found = ours_.find(prefixes_.our_name_for(theirs.name));
    if (found == ours_.end()) found = ours_.find(prefixes_.our_name_for(with_todays_norm_names(theirs.name)));
    return found == ours_.end() ? nullptr : found->second;
  }

  void add(const Tensor* ours, const Tensor& theirs) {
    if (!ours && is_ignored_by_loader(theirs.name)) return;
    if (!ours && !is_constant_buffer(theirs)) return missing_.push_back(theirs.name);
    if (!ours) borrowed_.push_back(theirs.name);
    if (ours && ours->shape != theirs.shape) {
      misshapen_.push_back(
          text("{} is {} here, but {} there", quote(theirs.name), to_string(ours->shape), to_string(theirs.shape)));
    }
    Tensor& tensor = fitted_.emplace_back(ours ? *ours : theirs);
    tensor.name = theirs.name;
    tensor.view.reset();
    tensor.weight_set = tensor.name_in_set = tensor.part = tensor.name_in_part = "";
    // Its loader looks for both, so they must not be stored as one.
    if (!sources_.insert(tensor.source).second) tensor.source = stored_apart(tensor.source);
  }

  /// Sharded saves store a tied weight under each of its names.
  void pass_over(const Tensor& tensor) {
    if (std::ranges::any_of(fitted_, [&](const Tensor& kept) { return have_same_values(tensor, kept); }))
      return copies_.push_back(tensor.name);
    (is_constant_buffer(tensor) ? dropped_ : unexpected_).push_back(tensor.name);
  }

  void require_fit() const {
    std::string lines;
    if (!missing_.empty()) lines += text("\n  missing: {}", some_of(missing_, kNamesInMisfit));
    if (!unexpected_.empty()) lines += text("\n  unexpected: {}", some_of(unexpected_, kNamesInMisfit));
    if (!untied_.empty()) lines += text("\n  tied there, but different here: {}", some_of(untied_, kNamesInMisfit));
    for (std::size_t i = 0; i < std::min(misshapen_.size(), kNamesInMisfit); ++i) lines += "\n  " + misshapen_[i];
    if (lines.empty()) return;
    if (!unexpected_.empty()) lines += "\n  hint: --drop leaves weights out, and --rename gives them other names";
    if (!missing_.empty())
      lines += text("\n  hint: if its loader {}, give --like a copy of the folder without the weights",
                    unexpected_.empty() ? "ignores those" : "knows these names too");
    fail<MismatchError>("the model does not fit {}{}", like_.path, lines);
  }

  const Checkpoint& model_;
  const Checkpoint& like_;
  const std::unordered_map<std::string_view, const Tensor*> ours_;
  const Prefixes prefixes_;
  std::vector<Tensor> fitted_;
  std::set<const Tensor*> taken_;
  std::set<SourcePtr> sources_;
  std::vector<std::string> missing_, unexpected_, misshapen_, untied_, borrowed_, dropped_, copies_;
};

}  // namespace

Checkpoint fit_to(Checkpoint model, const Checkpoint& like, const Observer& observer) {
  if (like.tensors.empty()) fail("{}: it holds no tensors", like.path);
  ensure_facts(model);
  std::vector<Tensor> fitted = Fitter(model, like).fit(observer);
  model.tensors = std::move(fitted);
  model.tree = {};
  model.doubt = like.doubt;
  model.stated_roles.clear();
  model.parts = std::vector<PartFacts>{{.is_default = true}};
  return model;
}

bool is_constant_buffer(const Tensor& tensor) {
  const bool is_weight_in_codes =
      tensor.quantisation || (is_integer(tensor.dtype) && tensor.dtype != DType::kBool &&
                              tensor_leaf(tensor.name) != "bias" && is_named_like_weight(tensor.name));
  return tensor.kind == TensorKind::kBuffer && !is_weight_in_codes && !contains(tensor.name, "running_") &&
         !contains(tensor.name, "moving_");
}

SourcePtr stored_apart(const SourcePtr& source) {
  return deferred_source(source->size(), [source] { return source; }, source->access());
}

bool have_same_values(const Tensor& a, const Tensor& b) {
  return a.dtype == b.dtype && a.shape == b.shape && (a.source == b.source || have_same_bytes(*a.source, *b.source));
}

bool have_same_bytes(const Source& first, const Source& second) {
  if (first.size() != second.size()) return false;
  bool same = true;
  for_each_block(first.size(), kBlockBytes, [&](std::uint64_t offset, std::size_t size) {
    if (same) same = read_range(first, offset, size) == read_range(second, offset, size);
  });
  return same;
}

}  // namespace tensorkeep
