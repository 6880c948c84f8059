#include <map>

#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "core/tree.h"
#include "core/views.h"
#include "formats/format.h"
#include "formats/torch/pieces.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::torch {
namespace {

bool is_dtensor(const Value& value) {
  if (!value.instance() || value.class_name() != "torch._tensor._rebuild_from_type_v2") return false;
  return value.instance()->arguments.item(1).class_name().ends_with(".DTensor");
}

/// A class with slots is pickled with a pair: its dict, and those.
const Value& attribute_of(const Value& dtensor, std::string_view name) {
  const Value& state = dtensor.instance()->arguments.item(3);
  if (!state.is_sequence()) return state.at(name);
  return state.item(0)[name].is_null() ? state.item(1).at(name) : state.item(0)[name];
}

/// What one dimension of the mesh does to a tensor.
struct MeshCut {
  /// Negative if it replicates.
  std::int64_t axis = -1;
  std::int64_t split_factor = 1;

  bool operator==(const MeshCut&) const = default;

  static MeshCut from(const Value& placement, std::int64_t rank_of_tensor) {
    const std::string type = placement.class_name();
    if (type.ends_with(".Replicate")) return {};
    if (!type.ends_with("Shard") || placement["dim"].is_null())
      fail("its placement is {}, which we cannot join", quote(type));
    const std::int64_t dim = placement["dim"].integer();
    if (dim < -rank_of_tensor || dim >= rank_of_tensor) damaged("it is sharded along an axis that it does not have");
    MeshCut cut{.axis = dim < 0 ? dim + rank_of_tensor : dim};
    for (const char* key : {"split_factor", "_split_factor"}) {
      if (!placement[key].is_null()) cut.split_factor = placement[key].integer();
    }
    return cut;
  }
};

/// One DTensor, as its ranks' files come in.
class ShardedTensor {
 public:
  void add(const Value& pickled, const std::unordered_map<std::string_view, const Tensor*>& tensors) {
    const Value& arguments = pickled.instance()->arguments;
    const Value& spec = attribute_of(pickled, "_spec");
    const Value& local_leaf = attribute_of(pickled, "_local_tensor");
    if (!local_leaf.is(Value::Kind::kTensor)) fail("its shards are no plain tensors");
    const Tensor& local = *tensors.at(local_leaf.str());
    const Shape shape = arguments.item(2).item(2).plain().integers();
    std::vector<MeshCut> cuts;
    for (const Value& placement : spec.at("placements").items())
      cuts.push_back(MeshCut::from(placement, std::ssize(shape)));
    const Value& coordinate = spec.at("mesh")["_coordinate_on_dim"];
    if (coordinate.is_null()) fail("a rank's file does not say where that rank was in the mesh");
    if (shards_.empty()) {
      whole_ = {.dtype = local.dtype, .shape = shape, .checksummed = local.checksummed};
      cuts_ = cuts;
      mesh_.assign(cuts.size(), 1);
    }
    const Shape place = coordinate.integers();
    if (shape != whole_.shape || local.dtype != whole_.dtype || cuts != cuts_ || place.size() != cuts.size())
      damaged("the ranks' files disagree about its shape, dtype or placement");
    for (std::size_t i = 0; i < place.size(); ++i) {
      if (place[i] < 0 || place[i] > INT32_MAX) damaged("a rank lies outside the mesh");
      mesh_[i] = std::max(mesh_[i], place[i] + 1);
    }
    shards_.push_back({place, local.shape, local.source});
  }

  bool is_whole_on_one_rank() const { return shards_.size() == 1 && shards_[0].shape == whole_.shape; }

  Tensor joined(const std::string& name) const {
    Tensor tensor = whole_;
    tensor.name = name;
    if (is_whole_on_one_rank()) {
      tensor.source = shards_[0].source;
      return tensor;
    }
    std::map<std::pair<Shape, Shape>, std::vector<SourcePtr>> copies_by_box;
    for (const Shard& shard : shards_) {
      const Piece box = box_at(shard.coordinate);
      if (box.shape != shard.shape && element_count(box.shape) + element_count(shard.shape) > 0)
        refuse_shape(shard, box);
      if (element_count(box.shape) > 0) copies_by_box[{box.start, box.shape}].push_back(shard.source);
    }
    std::vector<Piece> pieces;
    pieces.reserve(copies_by_box.size());
    for (auto& [box, copies] : copies_by_box)
      pieces.push_back({box.first, box.second, one_of_equal_copies(std::move(copies))});
    tensor.source = assemble(std::move(pieces), size_of(tensor.dtype), tensor.shape);
    return tensor;
  }

 private:
  struct Shard {
    Shape coordinate;
    Shape shape;
    SourcePtr source;
  };

  [[noreturn]] void refuse_shape(const Shard& shard, const Piece& expected) const {
    std::uint64_t stored = 0;
    for (const Shard& one : shards_) stored += element_count(one.shape);
    if (stored == whole_.count()) fail("its shards are of uneven sizes, and nothing says where each starts");
    damaged("a shard has the shape {}, where {} ranks give {}: a rank's file is missing", to_string(shard.shape),
            shards_.size(), to_string(expected.shape));
  }

  /// FSDP2 marks as strided the cut that it made last, of what tensor parallelism had left.
  std::vector<std::size_t> order_of_cuts() const {
    std::vector<std::size_t> order;
    std::vector<std::size_t> made_last;
    for (std::size_t i = 0; i < cuts_.size(); ++i) {
      std::int64_t later_ranks = 1;
      for (std::size_t j = i + 1; j < cuts_.size() && later_ranks <= INT32_MAX; ++j)
        later_ranks *= cuts_[j].axis == cuts_[i].axis ? mesh_[j] : 1;
      const bool is_strided = cuts_[i].split_factor != 1;
      if (is_strided && (cuts_[i].split_factor != later_ranks || !made_last.empty()))
        fail("its shards are strided in a way that we cannot join");
      if (cuts_[i].axis >= 0) (is_strided ? made_last : order).push_back(i);
    }
    order.insert(order.end(), made_last.begin(), made_last.end());
    return order;
  }

  /// As torch.chunk cuts, but the last ranks may get nothing.
  Piece box_at(const Shape& coordinate) const {
    Piece box{Shape(whole_.shape.size()), whole_.shape};
    for (const std::size_t i : order_of_cuts()) {
      std::int64_t& size = box.shape[cuts_[i].axis];
      const std::int64_t each = size / mesh_[i] + (size % mesh_[i] > 0 ? 1 : 0);
      const std::int64_t start = std::min(size, each * coordinate[i]);
      box.start[cuts_[i].axis] += start;
      size = std::min(each, size - start);
    }
    return box;
  }

  Tensor whole_;
  std::vector<MeshCut> cuts_;
  /// How it is pickled changes between versions, so it is taken from the ranks' coordinates.
  Shape mesh_;
  std::vector<Shard> shards_;
};

class RankJoiner {
 public:
  void add(const Checkpoint& rank) {
    const auto tensors = rank.by_name();
    std::size_t count = 0;
    visit(rank.tree, [&](const Value& value, const std::string& path) {
      if (!is_dtensor(value)) return true;
      if (ranks_ > 0 && !sharded_.contains(path)) fail("only some ranks hold {}", quote(path));
      with_context(quote(path), [&] { sharded_[path].add(value, tensors); });
      ++count;
      return false;
    });
    if (count != sharded_.size()) fail("the ranks hold different tensors");
    ++ranks_;
  }

  bool is_empty() const { return sharded_.empty(); }
  bool is_whole_on_one_rank() const {
    return std::ranges::all_of(sharded_, [](const auto& one) { return one.second.is_whole_on_one_rank(); });
  }

  /// Puts the whole tensors in the place of the first rank's.
  void replace_in(Checkpoint& first) const {
    const auto stored = first.by_name();
    std::vector<Tensor> tensors;
    // By the first rank's piece, which tied tensors share.
    std::map<std::pair<SourcePtr, Shape>, SourcePtr> wholes;
    first.tree = transform(first.tree, [&](const Value& value, const std::string& path) -> std::optional<Value> {
      if (value.is(Value::Kind::kTensor)) tensors.push_back(*stored.at(value.str()));
      if (!is_dtensor(value)) return std::nullopt;
      const std::string name = path.empty() ? "tensor" : path;
      Tensor& whole = tensors.emplace_back(with_context(quote(name), [&] { return sharded_.at(path).joined(name); }));
      const SourcePtr& piece = stored.at(attribute_of(value, "_local_tensor").str())->source;
      if (piece->size() > 0) whole.source = wholes.try_emplace({piece, whole.shape}, whole.source).first->second;
      return Value::tensor(name);
    });
    first.tensors = std::move(tensors);
  }

 private:
  std::map<std::string, ShardedTensor> sharded_;
  std::size_t ranks_ = 0;
};

/// By their names, a sample of each weight that is no DTensor.
std::map<std::string, std::string> samples_of_plain_weights(const Checkpoint& rank) {
  std::map<std::string, std::string> samples;
  for (const Tensor& tensor : rank.tensors) {
    if (tensor.encoded || tensor.role != Role::kModel || !must_be_same_on_all_ranks(tensor)) continue;
    samples[tensor.name] = sample_of(*tensor.source);
  }
  return samples;
}

}  // namespace

Checkpoint join_dtensors(FileSystem& fs, const std::vector<std::string>& paths) {
  Checkpoint first = read_file(fs, paths.front());
  RankJoiner joiner;
  joiner.add(first);
  if (joiner.is_empty()) fail("nothing in them says how they join");
  const auto samples = samples_of_plain_weights(first);
  for (const std::string& path : std::span(paths).subspan(1)) {
    const Checkpoint rank = read_file(fs, path);
    with_context(base_name(path), [&] { joiner.add(rank); });
    if (rank.step && first.step && rank.step != first.step)
      damaged("{} is not from the same save as {}", base_name(path), base_name(paths.front()));
    const auto theirs = samples_of_plain_weights(rank);
    if (const auto [ours, other] = std::ranges::mismatch(samples, theirs); samples != theirs) {
      fail("the ranks hold different values for {}, and nothing says how they join",
           quote(ours == samples.end() ? other->first : ours->first));
    }
  }
  joiner.replace_in(first);
  first.files = paths;
  first.description = text("DTensors of {}", count_of(paths.size(), "rank"));
  return finish_joining(std::move(first), fs);
}

void unwrap_whole_dtensors(Checkpoint& checkpoint) {
  if (std::ranges::none_of(checkpoint.tensors, &Tensor::encoded)) return;
  RankJoiner joiner;
  try {
    joiner.add(checkpoint);
  } catch (const Error&) {
    // They stay as they were pickled.
    return;
  }
  if (joiner.is_empty() || !joiner.is_whole_on_one_rank()) return;
  joiner.replace_in(checkpoint);
  assign_roles(checkpoint);
}

}  // namespace tensorkeep::torch
