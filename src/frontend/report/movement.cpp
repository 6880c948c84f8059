#include "frontend/report/movement.h"

#include <algorithm>
#include <bit>

#include "io/paths.h"
#include "runs/list.h"
#include "saves/parts.h"
#include "tensorkeep/core/error.h"
#include "tensorkeep/ops/compare.h"
#include "tensorkeep/ops/mean.h"
#include "tensorkeep/ops/select.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

/// "encoder.0.weight" and "encoder.0.bias" are one layer.
std::string layer_of(const Tensor& tensor) {
  std::string name =
      without_suffix(tensor.name_in_set.empty() ? tensor.name : tensor.name_in_set, "/.ATTRIBUTES/VARIABLE_VALUE");
  const std::size_t last = name.find_last_of("./");
  return last == std::string::npos ? name : without_suffix(name.substr(0, last), "/vars");
}

/// Every Nth and the last. N is a power of two, so that a growing run keeps its earlier intervals for long.
std::vector<const Entry*> saves_to_compare(const Listing& listing) {
  constexpr std::size_t kMostIntervals = 12;
  std::vector<const Entry*> sound;
  for (const Entry& entry : listing.entries) {
    const bool is_new_step = sound.empty() || sound.back()->step != entry.step;
    if (entry.state == State::kComplete && entry.finite && is_new_step) sound.push_back(&entry);
  }
  if (sound.size() < 2) return {};
  const std::size_t stride = std::bit_ceil((sound.size() - 2) / kMostIntervals + 1);
  std::vector<const Entry*> chosen;
  for (std::size_t i = 0; i + 1 < sound.size(); i += stride) chosen.push_back(sound[i]);
  chosen.push_back(sound.back());
  return chosen;
}

Movement movement_between(const Entry& from, const Entry& to, const Context& context) {
  FileSystem& fs = *context.fs;
  const auto weights_of = [&](const Entry& entry) {
    Checkpoint checkpoint = open_all_parts(fs, survey(fs, entry));
    drop_tensors(checkpoint, [](const Tensor& tensor) { return !is_averaged(tensor); });
    return checkpoint;
  };
  std::map<std::string, Distance> layers;
  try {
    const Comparison comparison = compare(weights_of(from), weights_of(to), {}, context);
    for (const TensorPair& pair : comparison.pairs) {
      if (pair.comparable) layers[layer_of(pair.first)].merge(pair.distance);
    }
  } catch (const Error& error) {
    const bool was_pruned = was_pruned_meanwhile(fs, from) || was_pruned_meanwhile(fs, to);
    return {.problem = was_pruned ? "" : error.what()};
  }
  Movement::Interval interval{from.step, to.step};
  for (const auto& [layer, distance] : layers) interval.layers[layer] = distance.relative();
  return {{interval}};
}

}  // namespace

Movement MovementReader::look(const Listing& listing, double deadline, const Context& context) {
  const std::vector<const Entry*> saves = saves_to_compare(listing);
  std::map<Pair, Movement> in_use;
  Movement all;
  for (std::size_t i = 1; i < saves.size(); ++i) {
    const Pair pair{saves[i - 1]->name, saves[i - 1]->time, saves[i]->name, saves[i]->time};
    if (!compared_.contains(pair)) {
      if (now() > deadline) return last_;
      compared_[pair] = movement_between(*saves[i - 1], *saves[i], context);
    }
    const Movement& one = in_use[pair] = compared_[pair];
    all.intervals.insert(all.intervals.end(), one.intervals.begin(), one.intervals.end());
    if (all.problem.empty()) all.problem = one.problem;
  }
  compared_ = std::move(in_use);
  last_ = all;
  return all;
}

}  // namespace tensorkeep
