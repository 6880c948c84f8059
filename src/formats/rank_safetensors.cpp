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

void add_pieces_of_file(std::map<std::string, PiecesOfTensor>& all, FileSystem& fs, const std::string& path) {
  std::optional<Checkpoint> own = safetensors_format().read(Input(fs, path));
  if (!own)
    damaged("it is not safetensors: it is cut short, or the writer was given a value that is no tensor, and spoilt it");
  if (!own->metadata.contains(kPlacesKey)) damaged("it does not say where its pieces start");
  const Value places = parse_json(own->metadata[kPlacesKey]);
  std::map<std::string, Value> by_name;
  for (const auto& [key, place] : places.entries()) by_name[key.str()] = place;
  for (const Tensor& tensor : own->tensors) add_piece(all, tensor, by_name[tensor.name].at("saved_offsets").integers());
}

std::string name_of(const RankFileName& name) {
  return text("shard-{:05}-model-{:05}-of-{:05}.safetensors", name.rank, name.number, name.count);
}

/// Empty if each rank up to the last one seen has a file of each number.
std::string first_absent(const std::vector<RankFileName>& names, std::int64_t ranks) {
  std::set<std::pair<std::int64_t, std::int64_t>> present;
  for (const RankFileName& name : names) {
    if (name.count != names[0].count) fail("{} and {} are of different saves", name_of(names[0]), name_of(name));
    present.emplace(name.rank, name.number);
  }
  // The writer takes the numbers from the user, who may count from 0.
  const std::int64_t first = std::ranges::min(names, {}, &RankFileName::number).number == 0 ? 0 : 1;
  for (std::int64_t rank = 1; rank <= ranks; ++rank) {
    for (std::int64_t number = first; number <= names[0].count; ++number) {
      if (!present.contains({rank, number})) return name_of({rank, number, names[0].count});
    }
  }
  return "";
}

std::vector<Tensor> joined_tensors(std::map<std::string, PiecesOfTensor> all) {
  std::vector<Tensor> tensors;
  for (auto& [name, whole] : all) {
    SourcePtr source = with_context(text("tensor {}", quote(name)), [&, &tensor = whole] {
      return assemble(std::move(tensor.pieces), size_of(tensor.dtype), tensor.shape);
    });
    tensors.push_back({.name = name, .dtype = whole.dtype, .shape = whole.shape, .source = std::move(source)});
  }
  return tensors;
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
    with_context(file, [&] { add_pieces_of_file(all, input.fs, path); });
  }
  if (names.empty()) return std::nullopt;
  const std::int64_t ranks = std::ranges::max(names, {}, &RankFileName::rank).rank;
  const std::string absent = first_absent(names, ranks);
  try {
    joined.tensors = joined_tensors(std::move(all));
  } catch (const DamagedError& error) {
    if (!absent.empty()) damaged("{} is missing", absent);
    damaged("{}\n  hint: some of the files may be left from a save by another number of ranks", error.what());
  }
  // A rank writes no file for which it has no piece. But a lost file may have held the ends of tensors, or whole ones.
  if (!absent.empty()) {
    fail(
        "there is no {}, and nothing says whether it was lost or never written\n  hint: if none was lost, join them "
        "with PyTorch's consolidate_safetensors_files",
        absent);
  }
  joined.description = text("safetensors from {}", count_of(ranks, "rank"));
  joined.warnings.push_back(text("joined the pieces of {}, as far as they reach", count_of(ranks, "rank")));
  joined.doubt = "its files record no shapes and no number of ranks, so a lost last rank would leave its tensors short";
  joined.framework = Framework::kPyTorch;
  assign_roles(joined);
  return joined;
}

}  // namespace

Format rank_safetensors_format() { return {.name = "safetensors by rank", .read = read_ranks}; }

}  // namespace tensorkeep
