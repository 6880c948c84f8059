#include "store/shares.h"

#include <set>
#include <unordered_set>
#include <utility>

#include "containers/tree_json.h"
#include "conventions/roles.h"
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
enum Field : std::uint8_t { kName, kStart, kFingerprint, kBytes, kTiedTo, kIsHeldTogether };

/// Whether ranks may each hold some such tensors of one state, as a pipeline's stages do.
bool is_held_together(const Tensor& tensor) { return tensor.placement || tensor.role != Role::kOther; }

/// How a rank's tree is not rank 0's.
class Differences {
 public:
  Differences(const Checkpoint& state, const std::unordered_set<std::string>& apart)
      : tensors_(state.by_name()), apart_(apart) {}

  /// By path, the rank's own values.
  Value patches = Value::map();
  /// As under kOwnKeysKey and kAdditionsKey.
  Value own_keys = Value::map();
  Value additions = Value::list();

  void find(const Value& own, const Value& first, const std::string& path) {
    const bool are_maps = own.is(Value::Kind::kMap) && first.is(Value::Kind::kMap);
    if (are_maps &&
        std::ranges::equal(own.entries(), first.entries(), {}, &Value::Entry::first, &Value::Entry::first)) {
      for (std::size_t i = 0; i < own.entries().size(); ++i)
        find(own.entries()[i].second, first.entries()[i].second, below(path, key_text(own.entries()[i].first, i)));
    } else if (are_maps && !path.empty() && holds_shared_tensor(own)) {
      join(own, first, path);
    } else if (own.is_sequence() && own.kind() == first.kind() && own.items().size() == first.items().size()) {
      for (std::size_t i = 0; i < own.items().size(); ++i)
        find(own.item(i), first.item(i), below(path, std::to_string(i)));
    } else if (own != first || (own.is(Value::Kind::kTensor) && apart_.contains(own.str()))) {
      if (path.empty()) fail<MismatchError>("its state has other keys than rank 0's");
      patches.add(path, own);
    }
  }

 private:
  static std::string below(const std::string& path, const std::string& key) {
    return path.empty() ? key : path + "/" + key;
  }

  bool holds_shared_tensor(const Value& tree) const {
    bool found = false;
    visit(tree, [&](const Value& value, const std::string&) {
      if (value.is(Value::Kind::kTensor) && !apart_.contains(value.str()) &&
          is_held_together(*tensors_.at(value.str())))
        found = true;
      return !found;
    });
    return found;
  }

  /// The keys that rank 0's map lacks are added to it. What the rank keeps apart gets an empty place there.
  void join(const Value& own, const Value& first, const std::string& path) {
    std::unordered_map<std::string, Value> of_first;
    for (const auto& [key, value] : first.entries()) of_first.emplace(key_text(key, of_first.size()), value);
    const Value keys = Value::list();
    for (const auto& [key, value] : own.entries()) {
      const std::string name = key_text(key, keys.items().size());
      keys.push_back(key);
      const bool is_plain = !value.is(Value::Kind::kTensor) && !value.is(Value::Kind::kMap) && !value.is_sequence();
      if (!of_first.contains(name) && is_plain) {
        // For another number of ranks; and as its own too, since an earlier rank may add another under this name.
        additions.push_back(Value::list({path, key, value}));
        patches.add(below(path, name), value);
        continue;
      }
      if (!of_first.contains(name)) {
        of_first[name] = place_for(value);
        additions.push_back(Value::list({path, key, of_first[name]}));
      }
      find(value, of_first[name], below(path, name));
    }
    own_keys.add(path, keys);
  }

  /// A map comes empty, to be joined in its turn.
  Value place_for(const Value& value) const {
    if (!holds_shared_tensor(value)) return {};
    if (value.is(Value::Kind::kTensor)) return value;
    if (value.is(Value::Kind::kMap)) return Value::map();
    const Value sequence = value.shallow_copy();
    for (Value& item : sequence.node().items) item = place_for(item);
    return sequence;
  }

  decltype(Checkpoint().by_name()) tensors_;
  const std::unordered_set<std::string>& apart_;
};

}  // namespace

std::string prefix_of_rank(int rank) { return text("{}/{}/", kRanksKey, rank); }

Value with_tensors_renamed(const Value& tree, const std::function<std::string(const std::string&)>& rename) {
  return transform(tree, [&](const Value& value, const std::string&) -> std::optional<Value> {
    if (!value.is(Value::Kind::kTensor)) return std::nullopt;
    Value leaf = value.shallow_copy();
    leaf.node().name = rename(value.str());
    return leaf;
  });
}

void take_boxes_apart(Checkpoint& state) {
  std::vector<Tensor> tensors;
  // Tied tensors stay tied.
  std::map<std::pair<SourcePtr, std::uint64_t>, SourcePtr> slices;
  for (Tensor& tensor : state.tensors) {
    if (!tensor.placement || tensor.placement->boxes.empty()) {
      tensors.push_back(std::move(tensor));
      continue;
    }
    const std::vector<Placement::Box> boxes = std::exchange(tensor.placement->boxes, {});
    std::uint64_t offset = 0;
    for (std::size_t i = 0; i < boxes.size(); ++i) {
      Tensor& box = tensors.emplace_back(tensor);
      if (i > 0) box.name += text("#{}", i);
      box.shape = boxes[i].shape;
      box.placement->start = boxes[i].start;
      box.placement->whole_name = tensor.name;
      const SourcePtr elements = slice(tensor.source, offset, byte_size(box.dtype, box.shape));
      box.source = slices.try_emplace({tensor.source, offset}, elements).first->second;
      offset += elements->size();
    }
  }
  state.tensors = std::move(tensors);
}

Value inventory_of(const Checkpoint& state, int rank, ContentHashes& hashes) {
  std::vector<SourcePtr> sources(state.tensors.size());
  std::ranges::transform(state.tensors, sources.begin(), &Tensor::source);
  hashes.take(sources);
  const std::vector<std::size_t> ties = state.ties();
  std::vector<Value> rows(ties.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Tensor& tensor = state.tensors[i];
    rows[i] = Value::list({tensor.whole_name(),
                           tensor.placement ? to_string(tensor.placement->start) + to_string(tensor.shape) : "",
                           text("{}{}{}", name_of(tensor.dtype), to_string(tensor.shape), hashes.of(tensor.source)),
                           ties[i] == i ? tensor.source->size() : 0,
                           ties[i] == i ? "" : state.tensors[ties[i]].whole_name(), is_held_together(tensor)});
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
      const std::string key = rows[i].item(kName).str() + rows[i].item(kStart).str();
      if (rank > 0 && !rows[i].item(kIsHeldTogether).truthy() && !items.contains(key)) continue;
      Item& item = items[key];
      if (!item.row) order.push_back(&item);
      if (!item.row) item.row = &rows[i];
      if (*item.row == rows[i]) {
        item.holders.emplace_back(rank, i);
        duties[rank][i] = kSkip;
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
  const Value replicas = Value::list();
  for (std::size_t i = 0; i < duties.size(); ++i) {
    const Tensor& tensor = state.tensors[i];
    if (duties[i] == kWrite) part.tensors.push_back(tensor);
    if (duties[i] != kKeepApart) continue;
    if (!tensor.placement) {
      apart.insert(tensor.name);
      continue;
    }
    Tensor& copy = part.tensors.emplace_back(tensor);
    copy.name = prefix_of_rank(rank) + tensor.name;
    copy.placement.reset();
    replicas.push_back(
        Value::list({tensor.whole_name(), Value::list_of(tensor.placement->start), Value::tensor(copy.name)}));
  }
  if (rank == 0) return part;
  std::vector<std::string> left_out;
  Differences differences(state, apart);
  differences.find(plain_tree(state.structure(), left_out), decode_tree(plan["tree"]), "");
  part.tree = with_tensors_renamed(differences.patches, [&, tensors = state.by_name()](const std::string& name) {
    Tensor& copy = part.tensors.emplace_back(*tensors.at(name));
    if (copy.placement) fail<MismatchError>("the sharded tensor {} has no place in rank 0's state", quote(name));
    return copy.name = prefix_of_rank(rank) + name;
  });
  if (!replicas.items().empty()) part.tree.add(kReplicasKey, replicas);
  if (!differences.own_keys.entries().empty()) part.tree.add(kOwnKeysKey, differences.own_keys);
  if (!differences.additions.items().empty()) part.tree.add(kAdditionsKey, differences.additions);
  return part;
}

}  // namespace tensorkeep
