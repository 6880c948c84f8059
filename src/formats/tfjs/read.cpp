#include <cmath>

#include "core/numbers.h"
#include "formats/tfjs/tfjs.h"
#include "io/cursor.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace tfjs {
namespace {

/// value = code * scale + minimum, computed as JavaScript does.
class Dequantised final : public ElementSource {
 public:
  Dequantised(const SourcePtr& codes, DType stored, DType dtype, const Value& quantization)
      : ElementSource({codes}, codes->size() / size_of(stored), 4),
        stored_(stored),
        dtype_(dtype),
        scale_(quantization.at("scale").number()),
        minimum_(quantization.at("min").number()) {}

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    const std::size_t width = size_of(stored_);
    const std::string codes = read_range(*inputs()[0], first * width, count * width);
    for (std::size_t i = 0; i < count; ++i) {
      const double code = width == 1 ? load<std::uint8_t>(&codes[i]) : load<std::uint16_t>(&codes[2 * i]);
      const double value = code * scale_ + minimum_;
      if (dtype_ == DType::kFloat32) {
        store(out + 4 * i, static_cast<float>(value));
      } else {
        store(out + 4 * i, static_cast<std::int32_t>(std::lrint(std::floor(value + 0.5))));
      }
    }
  }

  DType stored_;
  DType dtype_;
  double scale_;
  double minimum_;
};

Tensor read_weight(const Value& described, Cursor& data) {
  Tensor tensor{.name = described.at("name").str(),
                .dtype = parse_dtype(described["dtype"].str_or("float32")),
                .shape = described.at("shape").integers()};
  if (is_of_optimizer(described)) tensor.role = Role::kOptimizer;
  if (is_text(tensor.dtype)) {
    std::vector<std::string> strings;
    while (strings.size() < tensor.count()) strings.emplace_back(data.take(data.number<std::uint32_t>()));
    return make_string_tensor(tensor.name, tensor.shape, std::move(strings));
  }
  const Value& quantization = described["quantization"];
  const DType stored = quantization.is_null() ? tensor.dtype : parse_dtype(quantization.at("dtype").str());
  tensor.source = data.take_lazily(byte_size(stored, tensor.shape));
  if (quantization.is_null()) return tensor;
  if (stored == DType::kFloat16 && tensor.dtype == DType::kFloat32) {
    tensor.source = converted(tensor.source, stored, tensor.dtype, tensor.name);
  } else if ((stored == DType::kUInt8 || stored == DType::kUInt16) &&
             (tensor.dtype == DType::kFloat32 || tensor.dtype == DType::kInt32)) {
    tensor.source = std::make_shared<Dequantised>(tensor.source, stored, tensor.dtype, quantization);
  } else {
    damaged("{} cannot be quantised as {}", name_of(tensor.dtype), name_of(stored));
  }
  return tensor;
}

/// Shards have no stored sizes, but all except the last are equally long.
std::string suspect_shard(const Value& paths, const std::vector<SourcePtr>& shards) {
  std::uint64_t longest = 0;
  for (const SourcePtr& shard : shards) longest = std::max(longest, shard->size());
  std::size_t suspect = 0;
  while (suspect + 1 < shards.size() && shards[suspect]->size() == longest) ++suspect;
  return shards.empty() ? "no shard"
                        : text("shard {} ({} bytes)", quote(paths.item(suspect).str()), shards[suspect]->size());
}

void read_group(const Input& input, const Value& group, Checkpoint& checkpoint) {
  check_tensor_count(checkpoint.tensors.size() + group.at("weights").items().size());
  std::vector<SourcePtr> shards;
  for (const Value& path : group.at("paths").items()) shards.push_back(input.open_part(path.str(), checkpoint));
  Cursor data(concatenate(shards));
  with_context(suspect_shard(group["paths"], shards), [&] {
    for (const Value& weight : group.at("weights").items()) {
      checkpoint.tensors.push_back(
          with_context("weight " + quote(weight["name"].str_or("")), [&] { return read_weight(weight, data); }));
    }
    if (!data.at_end()) damaged("{} bytes follow the last weight", data.remaining());
  });
}

std::optional<Checkpoint> read(const Input& input) {
  const Value& json = input.json();
  const bool bare = json.is(Value::Kind::kList) && !json.items().empty() && !json.item(0)["paths"].is_null();
  const Value& groups = bare ? json : json["weightsManifest"];
  if (groups.is_null()) return std::nullopt;
  Checkpoint checkpoint{.description = "TF.js weights"};
  for (const Value& group : groups.items()) read_group(input, group, checkpoint);
  if (!json["modelTopology"].is_null()) {
    auto origin = std::make_shared<ModelOrigin>();
    origin->model = json;
    checkpoint.origin = std::move(origin);
    checkpoint.description = json["modelTopology"]["node"].is_null() ? "TF.js layers model" : "TF.js graph model";
  }
  if (const Value& ours = json["userDefinedMetadata"]["tensorkeep"]; ours.is(Value::Kind::kString))
    metadata_from_json(ours.str(), checkpoint);
  return checkpoint;
}

}  // namespace
}  // namespace tfjs

Format tfjs_format() {
  return {
      .name = "tfjs",
      .default_file = "model.json",
      .read = tfjs::read,
      .write = tfjs::write,
      .holds = [](DType dtype) { return can_widen(dtype) || dtype == DType::kString || dtype == DType::kComplex64; },
      .keeps_metadata = true,
      .can_shard = true,
      .framework = Framework::kTensorFlow,
      .opens_by_json = true,
      .can_quantise = true,
      .holds_keras_model = true,
      .keeps_origin = [](const Checkpoint& written) { return written.format == "tfjs" || written.format == "keras"; }};
}

}  // namespace tensorkeep
