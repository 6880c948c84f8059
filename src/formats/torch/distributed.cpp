#include <map>
#include <set>

#include "containers/pickle.h"
#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "core/pattern.h"
#include "core/tree.h"
#include "core/views.h"
#include "formats/torch/pieces.h"
#include "formats/torch/torch.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::torch {
namespace {

using Kind = Value::Kind;

/// A torch.Size.
Shape sizes(const Value& value) { return (value.instance() ? value.instance()->arguments.item(0) : value).integers(); }

DType dtype_of(const Value& properties) {
  const Value* state = properties.instance() ? &properties.instance()->state : nullptr;
  const std::string name = (state && state->is_sequence() ? state->item(0) : properties.at("dtype")).class_name();
  const auto dtype = find_dtype(std::string_view(name).substr(name.rfind('.') + 1));
  if (!dtype || !holds(*dtype)) fail("unknown dtype {}", quote(name));
  return *dtype;
}

/// Each stored piece is a whole torch.save zip, somewhere inside a rank's file.
class Reader {
 public:
  explicit Reader(const Input& input) : input_(input) {}

  /// The whole's index, or one rank's. What is replicated is then written by every rank.
  void add_index(const Value& metadata) {
    // A rank with no share of a tensor writes an empty piece, whose start may be that of another rank's.
    std::set<std::pair<std::string, Shape>> filled;
    for (const auto& [name, described] : metadata.at("state_dict_metadata").entries()) {
      if (described["chunks"].is_null()) filled.emplace(name.str(), Shape());
      for (const Value& chunk : described["chunks"].items()) {
        if (element_count(sizes(chunk.at("sizes"))) > 0) filled.emplace(name.str(), sizes(chunk.at("offsets")));
      }
    }
    for (const auto& [index, place] : metadata.at("storage_data").entries()) {
      const std::pair key(index.at("fqn").str(), index["offset"].is_null() ? Shape() : sizes(index["offset"]));
      if (filled.contains(key)) places_[key].push_back(place);
    }
    const Value& paths = metadata["planner_data"];
    for (const auto& [name, path] : paths.is(Kind::kMap) ? paths.entries() : Value().entries())
      paths_[name.str()] = path;
    for (const auto& [name, described] : metadata.at("state_dict_metadata").entries()) {
      if (!descriptions_.contains(name.str())) names_.push_back(name.str());
      descriptions_[name.str()].push_back(described);
    }
  }

  void add_other_ranks() {
    const std::vector<std::string> names = input_.fs.list(folder_of(input_.path));
    std::set<std::string> indexes;
    for (const std::string& name : names) {
      static const Pattern kOfRank(R"((__\d+)(_\d+\.distcp|\.metadata)$)");
      if (const auto rank = kOfRank.match(name)) indexes.insert(text("{}.metadata", (*rank)[1]));
    }
    for (std::size_t rank = 0; rank < indexes.size(); ++rank) {
      const std::string name = text("__{}.metadata", rank);
      if (name == base_name(input_.path)) continue;
      Cursor in(input_.open_part(name, checkpoint_));
      with_context(name, [&] { add_index(read_pickle(in)); });
    }
  }

  Checkpoint read() {
    for (const std::string& name : names_) {
      const std::vector<Value>& described = descriptions_[name];
      with_context(quote(name),
                   [&] { described[0]["chunks"].is_null() ? add_value(name) : add_tensor(name, described); });
    }
    checkpoint_.tree = with_lists(tree_.root(), "");
    // The ranks' plans are merged in any order.
    checkpoint_.in_saved_order = false;
    assign_roles(checkpoint_);
    return std::move(checkpoint_);
  }

 private:
  /// One for each rank that wrote it.
  const std::vector<Value>& places_of(const std::string& name, const Shape& start) const {
    const auto found = places_.find({name, start});
    if (found == places_.end()) damaged("the metadata does not say where its piece at {} is", to_string(start));
    return found->second;
  }

  SourcePtr stored(const Value& place) {
    if (!place["transform_descriptors"].items().empty())
      fail("it is compressed by a stream transform, which is not supported");
    const std::string& path = place.at("relative_path").str();
    if (path.ends_with(".safetensors")) fail("it is stored as safetensors\n  hint: open {} itself", quote(path));
    SourcePtr& file = files_[path];
    if (!file) file = input_.open_part(path, checkpoint_);
    return with_context(path, [&] { return slice(file, place.at("offset").integer(), place.at("length").integer()); });
  }

  SourcePtr stored_piece(const Value& place, DType dtype, const Shape& shape) {
    return deferred_source(byte_size(dtype, shape), [zip = stored(place), dtype] {
      const Checkpoint saved = read_zip(ZipReader(zip));
      if (saved.tensors.size() != 1 || saved.tensors[0].dtype != dtype)
        damaged("a piece is not one {} tensor", name_of(dtype));
      return saved.tensors[0].source;
    });
  }

  void add_tensor(const std::string& name, const std::vector<Value>& by_ranks) {
    const Value& described = by_ranks.front();
    Tensor tensor{.name = path_of(name),
                  .dtype = dtype_of(described.at("properties")),
                  .shape = sizes(described.at("size")),
                  .checksummed = true};
    std::vector<Value> chunks;
    for (const Value& one : by_ranks) {
      if (sizes(one.at("size")) != tensor.shape || dtype_of(one.at("properties")) != tensor.dtype)
        fail("the ranks hold it in different shapes or dtypes, and nothing says how they join");
      chunks.insert(chunks.end(), one["chunks"].items().begin(), one["chunks"].items().end());
    }
    tensor.role = role_from_name(tensor.name);
    const bool compares_copies = by_ranks.size() > 1 && must_be_same_on_all_ranks(tensor);
    std::vector<Piece> pieces;
    std::set<std::pair<Shape, Shape>> boxes;
    for (const Value& chunk : chunks) {
      Piece piece{.start = sizes(chunk.at("offsets")), .shape = sizes(chunk.at("sizes"))};
      if (element_count(piece.shape) == 0 || !boxes.emplace(piece.start, piece.shape).second) continue;
      std::vector<SourcePtr> copies;
      for (const Value& place : places_of(name, piece.start)) {
        if (copies.empty() || compares_copies) copies.push_back(stored_piece(place, tensor.dtype, piece.shape));
      }
      piece.source = one_of_equal_copies(std::move(copies));
      pieces.push_back(std::move(piece));
    }
    tensor.source = assemble(std::move(pieces), size_of(tensor.dtype), tensor.shape);
    tree_.insert(tensor.name, Value::tensor(tensor.name));
    checkpoint_.tensors.push_back(std::move(tensor));
  }

  void add_value(const std::string& name) {
    const std::string path = path_of(name);
    const Checkpoint saved = read_zip(ZipReader(stored(places_of(name, {}).front())));
    const auto tensors = saved.by_name();
    const Replacer adopt = [&](const Value& value, const std::string& at) -> std::optional<Value> {
      // Each value was pickled alone, so their identities would clash.
      if (value.has_node() && value.node().identity != 0) value.node().identity += identities_;
      if (value.is(Kind::kBackReference)) return Value::back_reference(value.integer() + identities_);
      if (!value.is(Kind::kTensor)) return std::nullopt;
      checkpoint_.tensors.push_back(*tensors.at(value.str()));
      checkpoint_.tensors.back().view.reset();
      Value leaf = value.shallow_copy();
      leaf.node().name = checkpoint_.tensors.back().name = at;
      return leaf;
    };
    const Value adopted = transform(saved.tree, adopt, path);
    visit(adopted, [&](const Value& value, const std::string&) {
      if (value.has_node()) identities_ = std::max(identities_, value.node().identity);
      return true;
    });
    tree_.insert(path, adopted);
  }

  /// The nested path that the flat name stood for.
  std::string path_of(const std::string& name) {
    const auto found = paths_.find(name);
    if (found == paths_.end()) return name;
    std::string path;
    for (const Value& key : found->second.items()) {
      if (key.is(Kind::kInt)) lists_.insert(path);
      path += (path.empty() ? "" : "/") + key_text(key, 0);
    }
    return path;
  }

  Value with_lists(const Value& value, const std::string& path) const {
    if (!value.is(Kind::kMap)) return value;
    Value map = value.shallow_copy();
    for (auto& [key, child] : map.node().entries)
      child = with_lists(child, (path.empty() ? "" : path + "/") + key_text(key, 0));
    if (!lists_.contains(path)) return map;
    Value list = Value::list();
    for (std::size_t i = 0; i < map.entries().size(); ++i) {
      if (map[std::to_string(i)].is_null()) return map;
      list.push_back(map[std::to_string(i)]);
    }
    return list;
  }

  const Input& input_;
  std::vector<std::string> names_;
  /// What each index says of a name.
  std::map<std::string, std::vector<Value>> descriptions_;
  Checkpoint checkpoint_{.format = "dcp", .description = "PyTorch distributed checkpoint"};
  TreeBuilder tree_;
  std::map<std::pair<std::string, Shape>, std::vector<Value>> places_;
  std::map<std::string, Value> paths_;
  std::set<std::string> lists_;
  std::map<std::string, SourcePtr> files_;
  std::uint32_t identities_ = 0;
};

}  // namespace

bool is_distributed_metadata(const Value& unpickled) {
  return unpickled.class_name().starts_with("torch.distributed.") && !unpickled["state_dict_metadata"].is_null();
}

Checkpoint read_distributed(const Input& input, const Value& metadata) {
  Reader reader(input);
  reader.add_index(metadata);
  if (base_name(input.path).starts_with("__")) reader.add_other_ranks();
  return reader.read();
}

}  // namespace tensorkeep::torch
