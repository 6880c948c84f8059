#include "store/shares.h"

#include <set>
#include <unordered_set>
#include <utility>

#include "containers/tree_json.h"
#include "core/tree.h"
#include "formats/plain_data.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// What a rank does with one of its tensors.
constexpr char kWrite = 'w';
constexpr char kSkip = 's';
constexpr char kKeepApart = 'a';

/// The fields of a row of an inventory.
enum Field : std::uint8_t { kName, kStart, kFingerprint, kBytes, kTiedTo };

std::string prefix_of_rank(int rank) { return text("{}/{}/", kRanksKey, rank); }

Value with_tensors_renamed(const Value& tree, const std::function<std::string(const std::string&)>& rename) {
  return transform(tree, [&](const Value& value, const std::string&) -> std::optional<Value> {
    if (!value.is(Value::Kind::kTensor)) return std::nullopt;
    Value leaf = value.shallow_copy();
    leaf.node().name = rename(value.str());
    return leaf;
  });
}

/// Adds to `patches`, by path, the parts of `own` that are not as in `first`.
void find_patches(const Value& own, const Value& first, const std::string& path,
                  const std::unordered_set<std::string>& apart, const Value& patches) {
  const auto below = [&](const std::string& key) { return path.empty() ? key : path + "/" + key; };
  if (own.is(Value::Kind::kMap) && first.is(Value::Kind::kMap) &&
      std::ranges::equal(own.entries(), first.entries(), {}, &Value::Entry::first, &Value::Entry::first)) {
    for (std::size_t i = 0; i < own.entries().size(); ++i)
      find_patches(own.entries()[i].second, first.entries()[i].second, below(key_text(own.entries()[i].first, i)),
                   apart, patches);
  } else if (own.is_sequence() && own.kind() == first.kind() && own.items().size() == first.items().size()) {
    for (std::size_t i = 0; i < own.items().size(); ++i)
      find_patches(own.item(i), first.item(i), below(std::to_string(i)), apart, patches);
  } else if (own != first || (own.is(Value::Kind::kTensor) && apart.contains(own.str()))) {
    if (path.empty()) fail<MismatchError>("its state has other keys than rank 0's");
    patches.add(path, own);
  }
}

}  // namespace

Value inventory_of(const Checkpoint& state, int rank, ContentHashes& hashes) {
  std::vector<SourcePtr> sources(state.tensors.size());
  std::ranges::transform(state.tensors, sources.begin(), &Tensor::source);
  hashes.take(sources);
  const std::vector<std::size_t> ties = state.ties();
  std::vector<Value> rows(ties.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Tensor& tensor = state.tensors[i];
    rows[i] =
        Value::list({tensor.name, tensor.placement ? to_string(tensor.placement->start) + to_string(tensor.shape) : "",
                     text("{}{}{}", name_of(tensor.dtype), to_string(tensor.shape), hashes.of(tensor.source)),
                     ties[i] == i ? tensor.source->size() : 0, ties[i] == i ? "" : state.tensors[ties[i]].name});
  }
  std::vector<std::string> left_out;
  return Value::map({{"tensors", Value::list(std::move(rows))},
                     {"tree", rank == 0 ? encode_tree(state.structure(), left_out) : Value()}});
}

Value plan_shares(const std::vector<Value>& inventories, Writers& writers) {
  struct Item {
    const Value* row = nullptr;
    /// Each rank that holds it, and where in its list.
    std::vector<std::pair<std::size_t, std::size_t>> holders;
    std::size_t writer = 0;
  };
  std::unordered_map<std::string, Item> items;
  std::vector<Item*> order;
  std::vector<std::string> duties;
  for (std::size_t rank = 0; rank < inventories.size(); ++rank) {
    const auto& rows = inventories[rank]["tensors"].items();
    duties.emplace_back(rows.size(), kKeepApart);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const bool is_piece = !rows[i].item(kStart).str().empty();
      const std::string key = rows[i].item(kName).str() + rows[i].item(kStart).str();
      if (!is_piece && rank > 0 && !items.contains(key)) continue;
      Item& item = items[key];
      if (!item.row) order.push_back(&item);
      if (!item.row) item.row = &rows[i];
      if (*item.row == rows[i]) {
        item.holders.emplace_back(rank, i);
        duties[rank][i] = kSkip;
      } else if (is_piece) {
        fail<MismatchError>("ranks {} and {} hold the same piece of tensor {}, with different values",
                            item.holders[0].first, rank, quote(rows[i].item(kName).str()));
      }
    }
  }
  // The largest first; a tied tensor has no bytes of its own, and so comes after the one that it follows.
  std::ranges::stable_sort(order, std::greater(), [](const Item* item) { return item->row->item(kBytes).integer(); });
  // What grows from save to save, as a list of losses does, must not shift the rest in a job that has no `writers` yet.
  std::ranges::stable_partition(order, [](const Item* item) { return !is_large_value(item->row->item(kName).str()); });
  std::vector<std::int64_t> load(inventories.size());
  const Writers before = std::exchange(writers, {});
  for (Item* item : order) {
    const auto twin = items.find(item->row->item(kTiedTo).str() + item->row->item(kStart).str());
    const std::string key = text("{}{} {} of {}", item->row->item(kName).str(), item->row->item(kStart).str(),
                                 item->row->item(kBytes).integer(), inventories.size());
    const auto earlier = before.find(key);
    const auto [rank, index] = std::ranges::min(item->holders, {}, [&](const auto& holder) {
      return std::tuple(twin != items.end() && holder.first != twin->second.writer,
                        earlier != before.end() && holder.first != earlier->second, load[holder.first]);
    });
    if (item->holders.size() > 1) writers[key] = rank;
    item->writer = rank;
    load[rank] += item->row->item(kBytes).integer();
    duties[rank][index] = kWrite;
  }
  return Value::map({{"duties", Value::list_of(duties)}, {"tree", inventories[0]["tree"]}});
}

Checkpoint share_of(const Checkpoint& state, int rank, const Value& plan) {
  const std::string& duties = plan["duties"].item(rank).str();
  Checkpoint part{.tree = state.structure(),
                  .metadata = state.metadata,
                  .framework = state.framework,
                  .stated_roles = state.stated_roles};
  std::unordered_set<std::string> apart;
  for (std::size_t i = 0; i < duties.size(); ++i) {
    if (duties[i] == kWrite) part.tensors.push_back(state.tensors[i]);
    if (duties[i] == kKeepApart) apart.insert(state.tensors[i].name);
  }
  if (rank == 0) return part;
  std::vector<std::string> left_out;
  const Value patches = Value::map();
  find_patches(plain_tree(state.structure(), left_out), decode_tree(plan["tree"]), "", apart, patches);
  part.tree = with_tensors_renamed(patches, [&, tensors = state.by_name()](const std::string& name) {
    Tensor& copy = part.tensors.emplace_back(*tensors.at(name));
    if (copy.placement) fail<MismatchError>("the sharded tensor {} is not part of rank 0's state", quote(name));
    return copy.name = prefix_of_rank(rank) + name;
  });
  return part;
}

Checkpoint as_seen_by(Checkpoint step, int rank, int size, const Observer& observer) {
  const Format* format = find_format(step.format);
  if (!format || !format->is_run_step || !step.tree.is(Value::Kind::kMap)) return step;
  const Value others = step.tree[kRanksKey];
  const auto saved_size = std::ssize(others.entries()) + 1;
  std::set<std::string> differing;
  for (const auto& other : others.entries()) {
    for (const auto& patch : other.second.entries()) differing.emplace(split(patch.first.str(), '/')[0]);
  }
  if (saved_size != size && !step.state_was_removed && rank == 0 && !differing.empty()) {
    observer.note(text("{}: saved by {} and restored on {}, so what differed between ranks does not go on exactly: {}",
                       step.path, count_of(saved_size, "rank"), size,
                       some_of({differing.begin(), differing.end()}, 8)));
  }
  const std::string prefix = prefix_of_rank(rank);
  const Value patches = with_tensors_renamed(others[std::to_string(rank)], [&](const std::string& name) {
    return name.substr(std::min(prefix.size(), name.size()));
  });
  std::unordered_map<std::string, Value> by_path;
  for (const auto& [path, patch] : patches.entries()) by_path.emplace(path.str(), patch);
  step.tree = step.tree.shallow_copy();
  step.tree.erase(kRanksKey);
  if (rank >= saved_size) step.tree.erase(kGeneratorsKey);
  step.tree = transform(step.tree, [&](const Value&, const std::string& path) {
    return by_path.contains(path) ? std::optional(by_path[path]) : std::nullopt;
  });

  const auto stored = step.by_name();
  std::vector<Tensor> tensors;
  visit(step.tree, [&](const Value& value, const std::string&) {
    if (!value.is(Value::Kind::kTensor)) return true;
    const auto found = stored.find(stored.contains(prefix + value.str()) ? prefix + value.str() : value.str());
    if (found != stored.end()) tensors.emplace_back(*found->second).name = value.str();
    return true;
  });
  step.tensors = std::move(tensors);
  assign_roles(step);
  return step;
}

}  // namespace tensorkeep
