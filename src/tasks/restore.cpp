#include "tensorkeep/tasks/restore.h"

#include <set>
#include <utility>

#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "core/numbers.h"
#include "core/platform.h"
#include "core/views.h"
#include "formats/tf/checkpoint.h"
#include "io/paths.h"
#include "ops/names.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/select.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kNamesShown = 8;

/// The main model under the keys that it was saved with. Its wrappers stay, as the live model may have them too.
Checkpoint main_model_as_saved(Checkpoint checkpoint) {
  ensure_facts(checkpoint);
  std::vector<PartFacts> parts = checkpoint.parts.value_or(std::vector<PartFacts>());
  std::set<std::string> sets;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.role == Role::kModel && !tensor.name_in_set.empty()) sets.insert(tensor.weight_set);
  }
  const bool is_one_set = sets.size() <= 1;
  for (PartFacts& part : parts) {
    part.lacks_names = false;
    if (part.loads_in_place) part.is_copy = false;
  }
  for (Tensor& tensor : checkpoint.tensors) {
    tensor.name_in_part = tensor.name_in_set;
    tensor.kind = TensorKind::kWeight;
    if (is_one_set) tensor.part.clear();
  }
  // One state dict is restored whole, even if it holds a model and its moving average.
  if (is_one_set) parts = {{.is_default = true}};
  checkpoint.parts = std::move(parts);
  return select(std::move(checkpoint), {.model_only = true});
}

/// The tensors that a group's values must come from, named as the group names them.
Checkpoint candidates_for(const Checkpoint& checkpoint, const DestinationGroup& group, const RestoreOptions& options) {
  Checkpoint found{.path = checkpoint.path};
  const std::string prefix = group.place.empty() ? "" : group.place + "/";
  for (const Tensor& tensor : checkpoint.tensors) {
    if (!tensor.name.starts_with(prefix) || (prefix.empty() && group.is_the_model)) continue;
    found.tensors.push_back(tensor);
    found.tensors.back().name.erase(0, prefix.size());
  }
  // A pickled module lies at "model" too, but under other names than it goes by.
  const auto named_otherwise = [&](const Tensor& tensor) {
    return tensor.weight_set.starts_with(group.place) && !tensor.name_in_set.empty() &&
           tensor.name_in_set != tensor.name;
  };
  if (group.is_the_model && (found.tensors.empty() || (is_main_weight_set(group.place) &&
                                                       std::ranges::any_of(found.tensors, named_otherwise)))) {
    found = main_model_as_saved(checkpoint);
  }
  std::erase_if(found.tensors, [&](const Tensor& tensor) {
    return std::ranges::any_of(group.ignored, [&](const std::string& path) {
      return tensor.name == path || tensor.name.starts_with(path + "/");
    });
  });
  return select(std::move(found), {.rename = options.rename});
}

/// The name to look for, for each destination.
std::vector<std::string> wanted_names(const tf::ObjectGraph* objects, const DestinationGroup& group) {
  std::unordered_map<std::string, std::string> keys;
  if (objects) {
    const std::vector<std::string> located = objects->locate(group.objects, group.place);
    for (std::size_t node = 0; node < located.size(); ++node) {
      if (!located[node].empty()) keys.emplace(group.objects[node].keys[0], located[node]);
    }
  }
  std::vector<std::string> names;
  names.reserve(group.destinations.size());
  for (const Destination& destination : group.destinations)
    names.push_back(keys.contains(destination.name) ? keys[destination.name] : destination.name);
  return names;
}

const Shape& whole_shape_of(const Destination& destination) {
  return destination.placement ? destination.placement->whole_shape : destination.shape;
}

bool can_give(const Tensor& saved, const Destination& destination) {
  const bool convertible =
      (is_float(saved.dtype) && is_float(destination.dtype)) ||
      (is_integer(saved.dtype) && is_integer(destination.dtype) && destination.dtype != DType::kBool);
  return saved.shape == whole_shape_of(destination) && (saved.dtype == destination.dtype || convertible) &&
         !saved.encoded;
}

class GroupMatcher {
 public:
  GroupMatcher(const Checkpoint& checkpoint, const DestinationGroup& group, const RestoreOptions& options)
      : group_(group) {
    const auto* origin = checkpoint.origin_as<tf::CheckpointOrigin>();
    const tf::ObjectGraph* objects = origin && origin->objects && !group.objects.empty() ? &*origin->objects : nullptr;
    saved_ = objects ? checkpoint : candidates_for(checkpoint, group, options);
    wanted_ = wanted_names(objects, group);
    by_objects_ = objects != nullptr;
    for (const Tensor& tensor : saved_.tensors) names_.push_back(tensor.name);
  }

  Matches match(const Observer& observer) {
    const NameMatch pairs = match_names(wanted_, names_, {.any_prefix = false});
    for (const std::string& explanation : pairs.explanations) {
      observer.note(replace_all(replace_all(explanation, "the first", "the model"), "the second", "the checkpoint"));
    }
    std::vector<bool> used(names_.size());
    for (std::size_t i = 0; i < wanted_.size(); ++i) {
      const auto partner = pairs.partner[i];
      if (partner) used[*partner] = true;
      result_.sources.push_back(partner ? source_for(saved_.tensors[*partner], group_.destinations[i]) : nullptr);
      if (!partner) absent_.push_back(i);
    }
    if (!cast_.empty())
      observer.note(text("cast {} to the model's dtype: {}", count_of(cast_.size(), "tensor"), some_of(cast_)));
    describe_problems(used);
    return std::move(result_);
  }

 private:
  SourcePtr source_for(const Tensor& saved, const Destination& destination) {
    if (!can_give(saved, destination)) {
      misshapen_.push_back(text("{} is {} {} in the checkpoint, but {} {} here", quote(destination.name),
                                name_of(saved.dtype), to_string(saved.shape), name_of(destination.dtype),
                                to_string(whole_shape_of(destination))));
      return nullptr;
    }
    if (saved.dtype != destination.dtype) cast_.push_back(destination.name);
    if (!destination.memory.empty()) filled_.insert(destination.memory.data());
    return converted(
        destination.placement ? box_of(saved, destination.placement->start, destination.shape) : saved.source,
        saved.dtype, destination.dtype, text("{}: tensor {}", saved_.path, quote(saved.stored_name)));
  }

  void describe_problems(const std::vector<bool>& used) {
    std::vector<std::string> missing;
    // A tied weight is often saved under one of its names only.
    for (const std::size_t i : absent_) {
      if (!filled_.contains(group_.destinations[i].memory.data())) missing.push_back(group_.destinations[i].name);
    }
    std::vector<std::string> unexpected;
    for (std::size_t i = 0; i < used.size(); ++i) {
      if (!used[i] && (!by_objects_ || is_leftover_weight(saved_.tensors[i], used))) unexpected.push_back(names_[i]);
    }
    const std::string where = group_.place.empty() ? "" : text(" in {}", quote(group_.place));
    auto& problems = result_.problems;
    if (!missing.empty()) problems.push_back(text("missing{}: {}", where, some_of(missing, kNamesShown)));
    if (!unexpected.empty()) problems.push_back(text("unexpected{}: {}", where, some_of(unexpected, kNamesShown)));
    for (std::size_t i = 0; i < std::min(misshapen_.size(), kNamesShown); ++i)
      problems.push_back(text("misshapen{}: {}", where, misshapen_[i]));
    if (misshapen_.size() > kNamesShown)
      problems.push_back(text("and {} more misshapen", misshapen_.size() - kNamesShown));
    if (const auto rename = by_objects_ ? std::nullopt : likely_rename(unexpected, missing)) {
      problems.push_back(text("hint: the likely rename is {0} to {1}: pass rename={{{0}: {1}}}", quote(rename->first),
                              quote(rename->second)));
    }
  }

  /// An object-based checkpoint may hold other things beside the model. Only floats of the object that matched count.
  bool is_leftover_weight(const Tensor& tensor, const std::vector<bool>& used) const {
    if (tensor.role != Role::kModel || !is_float(tensor.dtype) || tensor.shape.empty()) return false;
    const std::string_view owner = split(tensor.name, '/')[0];
    bool one_owner = true;
    bool same_owner = false;
    std::optional<std::string_view> first;
    for (std::size_t i = 0; i < used.size(); ++i) {
      if (!used[i]) continue;
      const std::string_view theirs = split(names_[i], '/')[0];
      first = first.value_or(theirs);
      one_owner = one_owner && theirs == first;
      same_owner = same_owner || theirs == owner;
    }
    return same_owner || !one_owner || owner.starts_with("layer");
  }

  const DestinationGroup& group_;
  Checkpoint saved_;
  bool by_objects_ = false;
  std::vector<std::string> wanted_;
  std::vector<std::string> names_;
  std::vector<std::size_t> absent_;
  std::vector<std::string> misshapen_;
  std::vector<std::string> cast_;
  std::set<const std::byte*> filled_;
  Matches result_;
};

}  // namespace

SourcePtr box_of(const Tensor& tensor, const Shape& start, const Shape& shape) {
  return box_within(tensor.source, size_of(tensor.dtype), tensor.shape, start, shape);
}

Matches match_destinations(const Checkpoint& checkpoint, const DestinationGroup& group, const RestoreOptions& options,
                           const Observer& observer) {
  return with_context(checkpoint.path, [&] { return GroupMatcher(checkpoint, group, options).match(observer); });
}

void report_problems(const Checkpoint& checkpoint, const std::vector<std::string>& problems,
                     const RestoreOptions& options, const Observer& observer) {
  if (problems.empty()) return;
  if (options.partial) {
    observer.note(text("{}: restored only in part\n  {}", checkpoint.path, join(problems, "\n  ")));
    return;
  }
  const std::string_view hint =
      checkpoint.state_was_removed
          ? "this step has kept only its model (keep_resumable), so restore that alone, or ask for a partial restore"
          : "for a warm start, ask for a partial restore";
  fail<MismatchError>("{}: does not fit, so nothing was restored\n  {}\n  hint: {}", checkpoint.path,
                      join(problems, "\n  "), hint);
}

void prove_readable(const std::vector<SourcePtr>& sources, const Observer& observer) {
  std::vector<Workload> workloads;
  workloads.reserve(sources.size());
  for (const SourcePtr& source : sources) workloads.push_back({source->size(), source->access()});
  for_each_range(workloads, observer, [&](std::size_t i, std::uint64_t offset, std::size_t size) {
    const Buffer block(workloads[i].access == Access::kLargeBlocks ? size : std::min(size, kBlockBytes));
    for_each_block(size, block.size(),
                   [&](std::uint64_t at, std::size_t count) { sources[i]->read(offset + at, block.first(count)); });
  });
  for (const SourcePtr& source : sources) source->verify();
}

void overwrite(const Checkpoint& checkpoint, const std::vector<ReadRequest>& requests, const Observer& observer) {
  std::uint64_t size = 0;
  for (const ReadRequest& request : requests) size += request.out.size();
  // A second read comes from the page cache, but a second download is as slow as the first.
  const bool stage = is_url(checkpoint.path) && size < platform::available_memory() / 4;
  const Buffer staged(stage ? size : 0);
  std::vector<ReadRequest> proven = requests;
  if (stage) {
    std::vector<ReadRequest> downloads;
    std::byte* place = staged.data();
    for (ReadRequest& request : proven) {
      const ByteSpan bytes(std::exchange(place, place + request.out.size()), request.out.size());
      downloads.push_back({std::exchange(request.source, borrowed_source(bytes)), bytes});
    }
    read_in_parallel(downloads, observer);
  } else {
    std::vector<SourcePtr> sources(requests.size());
    std::ranges::transform(requests, sources.begin(), &ReadRequest::source);
    prove_readable(sources, observer);
  }
  // Once live values are being overwritten, nothing may cancel it.
  read_in_parallel(proven, {});
}

void restore(const Checkpoint& checkpoint, const std::vector<Destination>& destinations, const RestoreOptions& options,
             const Observer& observer) {
  const Matches matches = match_destinations(checkpoint, {.destinations = destinations}, options, observer);
  report_problems(checkpoint, matches.problems, options, observer);
  std::vector<ReadRequest> requests;
  for (std::size_t i = 0; i < destinations.size(); ++i) {
    if (!matches.sources[i]) continue;
    if (destinations[i].memory.size() != matches.sources[i]->size())
      fail("destination {} has {} bytes, not {}", quote(destinations[i].name), destinations[i].memory.size(),
           matches.sources[i]->size());
    requests.push_back({matches.sources[i], destinations[i].memory});
  }
  overwrite(checkpoint, requests, observer);
}

}  // namespace tensorkeep
