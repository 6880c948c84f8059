#include "formats/rank_safetensors.h"

#include <map>
#include <set>

#include "containers/json.h"
#include "conventions/file_names.h"
#include "conventions/roles.h"
#include "core/views.h"
#include "formats/safetensors.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr const char* kPlacesKey = "DCP_SHARDING_INFO";

struct PiecesOfTensor {
  DType dtype;
  /// As far as the pieces reach: nothing records it.
  Shape shape;
  std::vector<Piece> pieces;
};

void add_piece(std::map<std::string, PiecesOfTensor>& all, const Tensor& tensor, const Shape& start) {
  PiecesOfTensor& whole = all.try_emplace(tensor.name, PiecesOfTensor{tensor.dtype, Shape(start.size())}).first->second;
  if (whole.dtype != tensor.dtype || whole.shape.size() != start.size() || start.size() != tensor.shape.size())
    damaged("the pieces of tensor {} differ in their dtype or their dimensions", quote(tensor.name));
  for (std::size_t axis = 0; axis < start.size(); ++axis) {
    if (!fits(start[axis], tensor.shape[axis], INT64_MAX))
      damaged("a piece of tensor {} lies outside it", quote(tensor.name));
    whole.shape[axis] = std::max(whole.shape[axis], start[axis] + tensor.shape[axis]);
  }
  if (tensor.count() > 0) whole.pieces.push_back({start, tensor.shape, tensor.source});
}

void require_no_gap(const std::vector<RankFileName>& names) {
  std::set<std::int64_t> ranks;
  std::set<std::int64_t> numbers;
  for (const RankFileName& name : names) {
    ranks.insert(name.rank);
    numbers.insert(name.number);
    if (name.count != names[0].count) fail("the files beside it are of several saves");
  }
  if (*ranks.rbegin() != std::ssize(ranks)) damaged("one of its ranks' files is missing");
  if (std::ssize(numbers) != names[0].count)
    damaged("only {} of its {} shards are there", numbers.size(), names[0].count);
}

std::optional<Checkpoint> read_ranks(const Input& input) {
  if (!as_rank_file(base_name(input.path))) return std::nullopt;
  const std::optional<Checkpoint> named = safetensors_format().read(input);
  if (!named || !named->metadata.contains(kPlacesKey)) return std::nullopt;
  Checkpoint joined{.format = "safetensors", .metadata = {{"format", "pt"}}};
  std::map<std::string, PiecesOfTensor> all;
  std::vector<RankFileName> names;
  for (const std::string& file : input.fs.list(folder_of(input.path))) {
    const std::optional<RankFileName> name = as_rank_file(file);
    if (!name) continue;
    names.push_back(*name);
    const std::string path = join_path(folder_of(input.path), file);
    if (file != base_name(input.path)) joined.files.push_back(path);
    with_context(file, [&] {
      std::optional<Checkpoint> own = safetensors_format().read(Input(input.fs, path));
      if (!own || !own->metadata.contains(kPlacesKey)) damaged("it does not say where its pieces start");
      const Value places = parse_json(own->metadata[kPlacesKey]);
      std::map<std::string, Value> by_name;
      for (const auto& [key, place] : places.entries()) by_name[key.str()] = place;
      for (const Tensor& tensor : own->tensors)
        add_piece(all, tensor, by_name[tensor.name].at("saved_offsets").integers());
    });
  }
  if (names.empty()) return std::nullopt;
  require_no_gap(names);
  for (auto& [name, whole] : all) {
    SourcePtr source = with_context(text("tensor {}", quote(name)), [&, &tensor = whole] {
      return assemble(std::move(tensor.pieces), size_of(tensor.dtype), tensor.shape);
    });
    joined.tensors.push_back({.name = name, .dtype = whole.dtype, .shape = whole.shape, .source = std::move(source)});
  }
  const std::int64_t ranks = std::ranges::max(names, {}, &RankFileName::rank).rank;
  joined.description = text("safetensors from {}", count_of(ranks, "rank"));
  joined.warnings.push_back(
      text("joined the pieces of {}; the files do not say whether there were more", count_of(ranks, "rank")));
  joined.framework = Framework::kPyTorch;
  assign_roles(joined);
  return joined;
}

}  // namespace

Format rank_safetensors_format() { return {.name = "safetensors by rank", .read = read_ranks}; }

}  // namespace tensorkeep
