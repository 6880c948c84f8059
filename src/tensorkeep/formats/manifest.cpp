#include "tensorkeep/formats/manifest.h"

#include <atomic>
#include <cmath>

#include "tensorkeep/containers/json.h"
#include "tensorkeep/containers/tree_json.h"
#include "tensorkeep/core/limits.h"
#include "tensorkeep/core/numbers.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/core/tree.h"
#include "tensorkeep/core/views.h"
#include "tensorkeep/formats/roles.h"
#include "tensorkeep/formats/safetensors.h"
#include "tensorkeep/io/paths.h"

namespace tensorkeep {
namespace {

constexpr std::int64_t kVersion = 1;
constexpr std::string_view kSignature = R"({"format":"tensorkeep",)";
constexpr std::string_view kSeal = R"(,"crc32c":)";
constexpr std::uint64_t kChecksumBlock = std::uint64_t{4} << 20;

std::uint32_t crc_of(std::string_view bytes) { return crc(Crc::kCastagnoli, bytes_of(bytes)); }

/// Passes floats through, and notices divergence. Minus infinity does not count: masks hold it.
class Watched final : public ElementSource {
 public:
  explicit Watched(const Tensor& tensor)
      : ElementSource({tensor.source}, tensor.count(), size_of(tensor.dtype)), dtype_(tensor.dtype) {}

  mutable std::atomic<bool> diverged = false;

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    inputs()[0]->read(first * element_size(), {out, count * element_size()});
    if (diverged || all_finite(dtype_, out, count)) return;
    std::vector<double> values(count);
    widen(dtype_, out, count, values.data());
    const bool scalar = size() == element_size();
    if (std::ranges::any_of(values, [&](double value) { return std::isnan(value) || (value == HUGE_VAL && !scalar); }))
      diverged = true;
  }

  DType dtype_;
};

/// Is verified only once some of it has been read, so that a rank that needs one piece does not read them all.
class OnDemand final : public DerivedSource {
 public:
  explicit OnDemand(const SourcePtr& block) : DerivedSource(block, block->size()) {}

  void verify() const override {
    if (touched_) inner().verify();
  }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override {
    touched_ = true;
    inner().read(offset, out);
  }

  mutable std::atomic<bool> touched_ = false;
};

/// A tensor on its way into a safetensors file.
struct Outgoing {
  std::shared_ptr<const Watched> watched;
  std::vector<ChecksummedPtr> blocks;
  std::uint64_t offset = 0;

  /// The tensor as the file holds it: as bytes, if safetensors has no such dtype.
  Tensor prepare(Tensor tensor) {
    if (is_text(tensor.dtype))
      fail("tensor {} is of {}, which a run cannot hold\n  hint: save text as plain values", quote(tensor.name),
           name_of(tensor.dtype));
    if (tensor.role == Role::kModel && is_float(tensor.dtype))
      tensor.source = watched = std::make_shared<Watched>(tensor);
    for_each_block(tensor.source->size(), kChecksumBlock, [&](std::uint64_t at, std::size_t size) {
      blocks.push_back(checksummed(slice(tensor.source, at, size), Crc::kCastagnoli));
    });
    tensor.source = concatenate({blocks.begin(), blocks.end()});
    if (!safetensors_format().holds(tensor.dtype)) {
      tensor.dtype = DType::kUInt8;
      tensor.shape = {static_cast<std::int64_t>(tensor.source->size())};
    }
    return tensor;
  }
};

Value describe(const Tensor& tensor, const Outgoing& outgoing, const std::string& file) {
  const Placement place = tensor.placement.value_or(Placement{tensor.shape, Shape(tensor.shape.size())});
  const Value checksums = Value::list();
  for (const ChecksummedPtr& block : outgoing.blocks) checksums.push_back(block->checksum());
  const Value piece = Value::map({{"file", file},
                                  {"offset", outgoing.offset},
                                  {"start", Value::list_of(place.start)},
                                  {"shape", Value::list_of(tensor.shape)},
                                  {"crc32c", checksums}});
  return Value::map({{"name", tensor.name},
                     {"dtype", name_of(tensor.dtype)},
                     {"shape", Value::list_of(place.whole_shape)},
                     {"pieces", Value::list({piece})}});
}

class StepReader {
 public:
  explicit StepReader(const Input& input)
      : input_(input), manifest_(unseal(read_all(*input.file, limits::kDocumentBytes))) {
    if (const std::int64_t version = manifest_.at("version").integer(); version > kVersion) {
      fail("it is of format version {}, and this tensorkeep reads up to {}\n  hint: upgrade tensorkeep", version,
           kVersion);
    }
    block_size_ = manifest_.at("block_size").integer();
    if (block_size_ < 4096) damaged("impossible block size {}", block_size_);
  }

  Checkpoint read() {
    for (const auto& [name, described] : manifest_.at("files").entries())
      files_[name.str()] = open_file(name.str(), described);
    std::unordered_map<std::string, std::size_t> index;
    for (const Value& described : manifest_.at("tensors").items()) {
      const std::string& name = described.at("name").str();
      const auto twin = index.find(described["same_as"].str_or(name));
      checkpoint_.tensors.push_back(
          twin != index.end() ? checkpoint_.tensors[twin->second]
                              : with_context("tensor " + quote(name), [&] { return tensor_from(described); }));
      checkpoint_.tensors.back().name = name;
      index.emplace(name, checkpoint_.tensors.size() - 1);
    }
    for (const auto& [key, content] : manifest_["metadata"].entries()) checkpoint_.metadata[key.str()] = content.str();
    checkpoint_.tree = decode_tree(manifest_["tree"]);
    checkpoint_.step = manifest_.at("step").integer();
    checkpoint_.path = folder_of(input_.path);
    assign_roles(checkpoint_);
    return std::move(checkpoint_);
  }

 private:
  SourcePtr open_file(const std::string& name, const Value& described) {
    SourcePtr file = input_.open_part(name, checkpoint_);
    if (const auto size = static_cast<std::uint64_t>(described.at("size").integer()); file->size() != size) {
      damaged("{} has {} bytes, not {}", quote(name), file->size(), size);
    }
    if (crc_of(read_range(*file, 0, described.at("header_size").integer())) !=
        described.at("header_crc32c").integer()) {
      damaged("the header of {} is damaged", quote(name));
    }
    return file;
  }

  Tensor tensor_from(const Value& described) {
    Tensor tensor{.dtype = parse_dtype(described.at("dtype").str()),
                  .shape = described.at("shape").integers(),
                  .checksummed = true};
    if (is_text(tensor.dtype)) damaged("a run holds no text tensors");
    std::vector<Piece> pieces;
    for (const Value& stored : described.at("pieces").items()) {
      Piece piece{.start = stored.at("start").integers(), .shape = stored.at("shape").integers()};
      const SourcePtr& file = files_[stored.at("file").str()];
      if (!file) damaged("it lies in a file that the manifest does not list");
      const SourcePtr bytes = slice(file, stored.at("offset").integer(), byte_size(tensor.dtype, piece.shape));
      std::vector<SourcePtr> blocks;
      for_each_block(bytes->size(), block_size_, [&](std::uint64_t at, std::size_t size) {
        blocks.push_back(std::make_shared<OnDemand>(
            checksummed(slice(bytes, at, size), Crc::kCastagnoli, stored.at("crc32c").item(blocks.size()).integer())));
      });
      piece.source = concatenate(std::move(blocks));
      pieces.push_back(std::move(piece));
    }
    const bool whole = pieces.size() == 1 && pieces[0].shape == tensor.shape;
    tensor.source = whole ? pieces[0].source : assemble(std::move(pieces), size_of(tensor.dtype), tensor.shape);
    return tensor;
  }

  const Input& input_;
  Value manifest_;
  std::int64_t block_size_ = 0;
  Checkpoint checkpoint_{.description = "tensorkeep step"};
  std::unordered_map<std::string, SourcePtr> files_;
};

std::optional<Checkpoint> read_step(const Input& input) {
  // A second sign is looked for, so that damage to the first bytes reads as damage.
  const bool ours = input.head.starts_with(kSignature) ||
                    (base_name(input.path) == kManifestName && contains(input.head, R"("block_size":)"));
  return ours ? std::optional(StepReader(input).read()) : std::nullopt;
}

/// Joins the receipts' lists of tensors: the pieces of one name come together.
Value merge_tensors(const std::vector<Value>& receipts, const Value& tree) {
  Value tensors = Value::list();
  std::unordered_map<std::string, Value> by_name;
  std::vector<Value> aliases;
  for (const Value& receipt : receipts) {
    for (const Value& tensor : receipt["tensors"].items()) {
      const auto [known, first] = by_name.emplace(tensor["name"].str(), tensor.shallow_copy());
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
      const Shape shape = piece["shape"].integers();
      pieces.push_back({piece["start"].integers(), shape, repeated_source("?", element_count(shape))});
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
  std::ranges::stable_sort(tensors.node().items, {},
                           [&](const Value& tensor) { return position[tensor["name"].str()]; });
  for (const Value& alias : aliases) tensors.push_back(alias);
  return tensors;
}

Value merge_trees(const std::vector<Value>& receipts) {
  Value tree = decode_tree(receipts[0]["tree"]);
  if (receipts.size() == 1) return tree;
  const Value others = Value::map();
  for (std::size_t rank = 1; rank < receipts.size(); ++rank)
    others.add(std::to_string(rank),
               receipts[rank]["tree"].is_null() ? Value::map() : decode_tree(receipts[rank]["tree"]));
  if (!tree.is_null()) tree.set(kRanksKey, others);
  return tree;
}

Value weights_of(const std::vector<Value>& receipts) {
  const Value checksums = Value::list();
  for (const Value& receipt : receipts) {
    if (!receipt["weights"].is_null()) checksums.push_back(receipt["weights"]);
  }
  return checksums;
}

}  // namespace

Format manifest_format() { return {.name = "tensorkeep", .read = read_step}; }

Value write_step_part(const std::string& folder, const StepPart& part, const Context& context) {
  const Checkpoint& checkpoint = part.checkpoint;
  const std::vector<std::size_t> ties = checkpoint.ties();
  std::vector<Tensor> stored;
  std::unordered_map<std::string, Outgoing> outgoing;
  for (std::size_t i = 0; i < ties.size(); ++i) {
    if (ties[i] == i) stored.push_back(outgoing[checkpoint.tensors[i].name].prepare(checkpoint.tensors[i]));
  }
  const SafetensorsFile file(stored, Value::map({{"format", "pt"}}));
  Layout layout(file.header);
  for (const Tensor* tensor : file.order) {
    outgoing[tensor->name].offset = layout.size();
    layout.add(tensor->source);
  }
  const std::string name = text("rank-{:05}.safetensors", part.rank);
  OutputPlan plan;
  plan.add(join_path(folder, name), layout);
  write_output(plan, {.allowed = true}, context);

  const Value tensors = Value::list();
  const Value diverged = Value::list();
  std::string weights;
  for (std::size_t i = 0; i < ties.size(); ++i) {
    const Tensor& tensor = checkpoint.tensors[i];
    const std::string& original = checkpoint.tensors[ties[i]].name;
    const Outgoing& written = outgoing[original];
    tensors.push_back(ties[i] == i ? describe(tensor, written, name)
                                   : Value::map({{"name", tensor.name}, {"same_as", original}}));
    if (!written.watched) continue;
    if (written.watched->diverged) diverged.push_back(tensor.name);
    for (const ChecksummedPtr& block : written.blocks) weights += text("{} ", block->checksum());
  }
  const Value metadata = Value::map();
  for (const auto& [key, content] : checkpoint.metadata) metadata.add(key, content);
  std::vector<std::string> left_out;
  const Value tree = encode_tree(checkpoint.tree, left_out);
  if (!left_out.empty())
    context.note(text("left out the classes of objects, which a run cannot hold: {}", some_of(left_out)));
  const Value sizes = Value::map(
      {{"size", layout.size()}, {"header_size", file.header.size()}, {"header_crc32c", crc_of(file.header)}});
  return Value::map({{"files", Value::map({{name, sizes}})},
                     {"tensors", tensors},
                     {"diverged", diverged},
                     {"weights", weights.empty() ? Value() : Value(crc_of(weights))},
                     {"metadata", metadata},
                     {"tree", tree}});
}

void write_manifest(const std::string& folder, std::int64_t step, double time, const std::vector<Value>& receipts,
                    FileSystem& fs) {
  const Value files = Value::map();
  for (const Value& receipt : receipts) {
    for (const auto& [name, sizes] : receipt["files"].entries()) files.add(name, sizes);
  }
  const Value tree = merge_trees(receipts);
  std::vector<std::string> left_out;
  const Value manifest = Value::map({{"format", "tensorkeep"},
                                     {"version", kVersion},
                                     {"step", step},
                                     {"time", time},
                                     {"ranks", receipts.size()},
                                     {"block_size", kChecksumBlock},
                                     {"weights", weights_of(receipts)},
                                     {"metadata", receipts[0]["metadata"]},
                                     {"files", files},
                                     {"tensors", merge_tensors(receipts, tree)},
                                     {"tree", encode_tree(tree, left_out)}});
  fs.write(join_path(folder, kManifestName), sealed(manifest), true);
}

bool has_same_weights(const std::string& folder, const std::vector<Value>& receipts, FileSystem& fs) {
  try {
    const Value weights = weights_of(receipts);
    return !weights.items().empty() &&
           to_json(unseal(fs.read(join_path(folder, kManifestName)))["weights"]) == to_json(weights);
  } catch (const Error&) {
    return false;
  }
}

std::vector<std::string> diverged_tensors(const Value& receipt) {
  std::vector<std::string> names;
  for (const Value& name : receipt["diverged"].items()) names.push_back(name.str());
  return names;
}

std::string sealed(const Value& object) {
  std::string json = to_json(object);
  json.pop_back();
  return text("{}{}{}}}\n", json, kSeal, crc_of(json));
}

Value unseal(std::string_view json) {
  const std::size_t seal = json.rfind(kSeal);
  if (seal == std::string_view::npos ||
      trim(json.substr(seal)) != text("{}{}}}", kSeal, crc_of(json.substr(0, seal)))) {
    damaged("it is damaged: it fails its checksum");
  }
  return parse_json(json);
}

}  // namespace tensorkeep
