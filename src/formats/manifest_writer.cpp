#include <atomic>
#include <cmath>

#include "containers/json.h"
#include "containers/tree_json.h"
#include "conventions/tensor_facts.h"
#include "core/numbers.h"
#include "core/tree.h"
#include "core/views.h"
#include "formats/manifest.h"
#include "formats/safetensors.h"
#include "io/checksummed.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kChecksumBlock = std::uint64_t{4} << 20;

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

Value stated_roles_of(const Checkpoint& checkpoint) {
  Value roles = Value::map();
  for (const auto& [path, role] : checkpoint.stated_roles) {
    if (is_utf8(path)) roles.add(path, name_of(role));
  }
  return roles;
}

Value weights_of(const std::vector<Value>& receipts) {
  const Value checksums = Value::list();
  for (const Value& receipt : receipts) {
    if (!receipt["weights"].is_null()) checksums.push_back(receipt["weights"]);
  }
  return checksums;
}

}  // namespace

Value write_step_part(const std::string& folder, const StepPart& part, const Context& context) {
  const Checkpoint& checkpoint = part.checkpoint;
  const std::vector<std::size_t> ties = checkpoint.ties();
  std::vector<Tensor> stored;
  std::unordered_map<std::string, Outgoing> outgoing;
  for (std::size_t i = 0; i < ties.size(); ++i) {
    if (ties[i] == i) stored.push_back(outgoing[checkpoint.tensors[i].name].prepare(checkpoint.tensors[i]));
  }
  const Value for_loaders = Value::map();
  if (const std::string_view tag = framework_tag(checkpoint, true); !tag.empty()) for_loaders.add("format", tag);
  const SafetensorsFile file(stored, for_loaders);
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
                     {"framework", name_of(checkpoint.framework)},
                     {"roles", stated_roles_of(checkpoint)},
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
                                     {"version", kStepVersion},
                                     {"step", step},
                                     {"time", time},
                                     {"ranks", receipts.size()},
                                     {"block_size", kChecksumBlock},
                                     {"weights", weights_of(receipts)},
                                     {"metadata", receipts[0]["metadata"]},
                                     {"framework", receipts[0]["framework"]},
                                     {"roles", receipts[0]["roles"]},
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

}  // namespace tensorkeep
