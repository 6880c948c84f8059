#include "store/rank_view.h"

#include <set>

#include "conventions/roles.h"
#include "core/tree.h"
#include "core/views.h"
#include "formats/format.h"
#include "store/shares.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// The parts of the state, such as "loader", in which some rank differed from the others.
std::vector<std::string> differing_parts(const Value& ranks) {
  std::set<std::string> parts;
  for (const auto& rank : ranks.entries()) {
    for (const auto& [path, patch] : rank.second.entries()) {
      if (path.str() == kReplicasKey) {
        for (const Value& replica : patch.items()) parts.emplace(split(replica.item(0).str(), '/')[0]);
      } else if (path.str() != kOwnKeysKey) {
        parts.emplace(split(path.str(), '/')[0]);
      }
    }
  }
  return {parts.begin(), parts.end()};
}

Value with_patches(const Value& tree, const Value& patches) {
  std::unordered_map<std::string, Value> by_path;
  for (const auto& [path, patch] : patches.entries()) by_path.emplace(path.str(), patch);
  return transform(tree, [&](const Value&, const std::string& path) {
    return by_path.contains(path) ? std::optional(by_path[path]) : std::nullopt;
  });
}

/// Cuts the maps that ranks held together down to one rank's keys. Where it names none, it had rank 0's.
Value with_own_keys(const Value& whole, const Value& own_keys, const Value& keys_of_rank_0) {
  std::unordered_map<std::string, Value> by_path;
  for (const Value* lists : {&own_keys, &keys_of_rank_0}) {
    for (const auto& [path, keys] : lists->entries()) by_path.emplace(path.str(), keys);
  }
  if (by_path.empty()) return whole;
  Value tree = transform(whole, [](const Value&, const std::string&) { return std::nullopt; });
  visit(tree, [&](const Value& value, const std::string& path) {
    const auto found = by_path.find(path);
    if (found == by_path.end() || !value.is(Value::Kind::kMap)) return true;
    std::set<std::string> kept;
    for (const Value& key : found->second.items()) kept.insert(key_text(key, 0));
    std::erase_if(value.node().entries,
                  [&](const Value::Entry& entry) { return !kept.contains(key_text(entry.first, 0)); });
    return true;
  });
  return tree;
}

}  // namespace

Checkpoint as_seen_by(Checkpoint step, int rank, int size, const Observer& observer) {
  const Format* format = find_format(step.format);
  if (!format || !format->is_run_step || !step.tree.is(Value::Kind::kMap)) return step;
  const Value ranks = step.tree[kRanksKey];
  const auto saved_size = std::ssize(ranks.entries()) + (ranks["0"].is_null() ? 1 : 0);
  const std::vector<std::string> differing = saved_size == size ? std::vector<std::string>() : differing_parts(ranks);
  if (!step.state_was_removed && rank == 0 && !differing.empty()) {
    observer.note(text("{}: saved by {} and restored on {}, so what differed between ranks does not go on exactly: {}",
                       step.path, count_of(saved_size, "rank"), size, some_of(differing, 8)));
  }
  const Value own = ranks[std::to_string(rank)];
  const std::string prefix = prefix_of_rank(rank);
  const Value patches = with_tensors_renamed(
      own, [&](const std::string& name) { return name.substr(std::min(prefix.size(), name.size())); });
  step.tree = step.tree.shallow_copy();
  step.tree.erase(kRanksKey);
  if (rank >= saved_size) step.tree.erase(kGeneratorsKey);
  if (saved_size == size) step.tree = with_own_keys(step.tree, own[kOwnKeysKey], ranks["0"][kOwnKeysKey]);
  step.tree = with_patches(step.tree, patches);

  const auto stored = step.by_name();
  std::unordered_map<std::string, std::vector<Piece>> replicas;
  std::set<std::string> names_of_replicas;
  for (const Value& replica : own[kReplicasKey].items()) {
    const auto copy = replica.item(2).is(Value::Kind::kTensor) ? stored.find(replica.item(2).str()) : stored.end();
    if (copy == stored.end()) continue;
    names_of_replicas.emplace(copy->first);
    if (saved_size == size)
      replicas[replica.item(0).str()].push_back(
          {replica.item(1).integers(), copy->second->shape, copy->second->source});
  }
  std::vector<Tensor> tensors;
  visit(step.tree, [&](const Value& value, const std::string&) {
    if (!value.is(Value::Kind::kTensor)) return true;
    const std::string own_name = prefix + value.str();
    const bool is_own = stored.contains(own_name) && !names_of_replicas.contains(own_name);
    const auto found = stored.find(is_own ? own_name : value.str());
    if (found == stored.end()) return true;
    Tensor& tensor = tensors.emplace_back(*found->second);
    tensor.name = value.str();
    for (const Piece& piece : replicas[tensor.name])
      tensor.source = overlaid(tensor.source, size_of(tensor.dtype), tensor.shape, piece);
    return true;
  });
  step.tensors = std::move(tensors);
  assign_roles(step);
  return step;
}

}  // namespace tensorkeep
