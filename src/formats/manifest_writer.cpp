#include <set>

#include "containers/tree_json.h"
#include "core/tree.h"
#include "core/views.h"
#include "formats/manifest.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Joins the receipts' lists of tensors: the pieces of one name come together.
Value merge_tensors(const std::vector<Value>& receipts, const Value& tree) {
  Value tensors = Value::list();
  std::unordered_map<std::string, Value> by_name;
  std::vector<Value> aliases;
  for (const Value& receipt : receipts) {
    for (const Value& tensor : receipt["tensors"].items()) {
      const auto [known, first] = by_name.try_emplace(tensor["name"].str());
      if (first) known->second = tensor.shallow_copy();
      const Value& merged = known->second;
      if (merged["dtype"] != tensor["dtype"] || merged["shape"] != tensor["shape"] ||
          merged["same_as"] != tensor["same_as"])
        fail<MismatchError>("the ranks disagree about tensor {}", quote(known->first));
      if (tensor["pieces"].is_null()) {
        if (first) aliases.push_back(merged);
        continue;
      }
      if (first) merged.set("pieces", Value::list());
      if (first) tensors.push_back(merged);
      merged["pieces"].push_back(tensor["pieces"].item(0));
    }
  }
  for (const Value& tensor : tensors.items()) {
    std::vector<Piece> pieces;
    for (const Value& piece : tensor["pieces"].items()) {
      Shape shape = piece["shape"].integers();
      // Only its size counts, and most pieces have their neighbour's.
      SourcePtr stand_in = pieces.empty() || pieces.back().shape != shape ? repeated_source("?", element_count(shape))
                                                                          : pieces.back().source;
      pieces.push_back({piece["start"].integers(), std::move(shape), std::move(stand_in)});
    }
    try {
      assemble(std::move(pieces), 1, tensor["shape"].integers());
    } catch (const DamagedError& error) {
      fail<MismatchError>("the ranks' pieces do not make up tensor {}: {}", quote(tensor["name"].str()), error.what());
    }
  }
  // However the ranks shared the writing, the order is the tree's.
  std::unordered_map<std::string, std::size_t> position;
  visit(tree, [&](const Value& value, const std::string&) {
    if (value.is(Value::Kind::kTensor)) position.emplace(value.str(), position.size());
    return true;
  });
  // A rank that keeps a whole list apart has its own copies of what it was given to write from that.
  const auto has_no_place = [&](const Value& tensor) {
    return !tree.is_null() && !position.contains(tensor["name"].str());
  };
  std::erase_if(aliases, has_no_place);
  std::set<std::string> originals;
  for (const Value& alias : aliases) originals.insert(alias["same_as"].str());
  std::erase_if(tensors.node().items,
                [&](const Value& tensor) { return has_no_place(tensor) && !originals.contains(tensor["name"].str()); });
  std::ranges::stable_sort(tensors.node().items, {},
                           [&](const Value& tensor) { return position[tensor["name"].str()]; });
  for (const Value& alias : aliases) tensors.push_back(alias);
  return tensors;
}

/// Adds to rank 0's maps what only other ranks hold.
class JoinedMaps {
 public:
  explicit JoinedMaps(Value tree) : tree_(std::move(tree)) {}

  /// The keys that rank 0 had of the maps that have grown.
  Value keys_of_rank_0 = Value::map();

  void add(const std::string& path, const Value& key, const Value& value) {
    if (maps_.empty()) index(tree_, "", false);
    const auto found = maps_.find(path);
    // Two stages may have put different things under one name.
    if (found == maps_.end()) fail<MismatchError>("the ranks disagree about {}", quote(path));
    Map& map = found->second;
    if (!map.keys) take_keys(map, path);
    const std::string name = key_text(key, map.value.entries().size());
    if (!map.keys->insert(name).second) return;
    map.value.add(key, value);
    index(value, path + "/" + name, true);
  }

 private:
  struct Map {
    Value value;
    bool was_added = false;
    std::optional<std::set<std::string>> keys;
  };

  void index(const Value& branch, const std::string& place, bool was_added) {
    visit(branch, [&](const Value& value, const std::string& path) {
      const std::string whole = place.empty() || path.empty() ? place + path : place + "/" + path;
      if (value.is(Value::Kind::kMap)) maps_.emplace(whole, Map{value, was_added});
      return true;
    });
  }

  void take_keys(Map& map, const std::string& path) const {
    const Value keys = Value::list();
    std::set<std::string> names;
    for (const auto& entry : map.value.entries()) {
      keys.push_back(entry.first);
      names.insert(key_text(entry.first, names.size()));
    }
    map.keys = std::move(names);
    if (!map.was_added) keys_of_rank_0.add(path, keys);
  }

  Value tree_;
  std::unordered_map<std::string, Map> maps_;
};

Value merge_trees(const std::vector<Value>& receipts) {
  Value tree = decode_tree(receipts[0]["tree"]);
  if (receipts.size() == 1) return tree;
  const Value ranks = Value::map();
  JoinedMaps joined(tree);
  for (std::size_t rank = 1; rank < receipts.size(); ++rank) {
    const Value own = receipts[rank]["tree"].is_null() ? Value::map() : decode_tree(receipts[rank]["tree"]);
    for (const Value& addition : own[kAdditionsKey].items())
      joined.add(addition.item(0).str(), addition.item(1), addition.item(2));
    own.erase(kAdditionsKey);
    ranks.add(std::to_string(rank), own);
  }
  if (!joined.keys_of_rank_0.entries().empty()) ranks.add("0", Value::map({{kOwnKeysKey, joined.keys_of_rank_0}}));
  if (!tree.is_null()) tree.set(kRanksKey, ranks);
  return tree;
}

std::vector<std::int64_t> weights_of(const std::vector<Value>& receipts) {
  std::vector<std::int64_t> checksums;
  for (const Value& receipt : receipts) {
    if (!receipt["weights"].is_null()) checksums.push_back(receipt["weights"].integer());
  }
  return checksums;
}

}  // namespace

StepSummary write_manifest(const std::string& folder, const StepRecord& record, const std::vector<Value>& receipts,
                           FileSystem& fs) {
  const Value files = Value::map();
  for (const Value& receipt : receipts) {
    for (const auto& [name, listed] : receipt["files"].entries()) files.add(name, listed);
  }
  const Value metrics = Value::map();
  for (const auto& [name, score] : record.metrics) metrics.add(name, score);
  const Value tree = merge_trees(receipts);
  const Value tensors = merge_tensors(receipts, tree);
  const auto is_of_optimizer = [](const Value& tensor) { return tensor["role"].str() == name_of(Role::kOptimizer); };
  std::vector<std::string> left_out;
  const std::string manifest =
      sealed(Value::map({{"format", "tensorkeep"},
                         {"version", kStepVersion},
                         {"step", record.step},
                         {"time", record.time},
                         {"ranks", receipts.size()},
                         {"block_size", kChecksumBlock},
                         {"finite", record.finite},
                         {"metrics", encode_tree(metrics, left_out)},
                         {"metric", encode_tree(record.criterion.metric, left_out)},
                         {"mode", record.criterion.mode ? Value(name_of(*record.criterion.mode)) : Value()},
                         {"journal_length", record.journal_length},
                         {"has_optimizer", std::ranges::any_of(tensors.items(), is_of_optimizer)},
                         {"weights", Value::list_of(weights_of(receipts))},
                         {"metadata", receipts[0]["metadata"]},
                         {"framework", receipts[0]["framework"]},
                         {"roles", receipts[0]["roles"]},
                         {"files", files},
                         {"tensors", tensors},
                         {"tree", encode_tree(tree, left_out)}}));
  try {
    check_manifest(fs, folder, manifest);
  } catch (const IoError&) {
    throw;
  } catch (const Error& error) {
    fail("step {} was not saved, as it could not be read back: {}", record.step, error.what());
  }
  fs.write(join_path(folder, kManifestName), manifest, true);
  return summarise_manifest(manifest);
}

bool has_same_weights(const std::string& folder, const std::vector<Value>& receipts, FileSystem& fs) {
  try {
    const std::vector<std::int64_t> weights = weights_of(receipts);
    return !weights.empty() && read_step_summary(fs, folder).weights == weights;
  } catch (const Error&) {
    return false;
  }
}

std::vector<std::string> diverged_tensors(const Value& receipt) {
  std::vector<std::string> names;
  for (const Value& name : receipt["diverged"].items()) names.push_back(name.str());
  return names;
}

}  // namespace tensorkeep
