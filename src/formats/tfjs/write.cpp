#include <cmath>

#include "containers/json.h"
#include "core/numbers.h"
#include "core/pattern.h"
#include "formats/keras/keras.h"
#include "formats/tfjs/tfjs.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tfjs {
namespace {

constexpr std::uint64_t kDefaultShardBytes = std::uint64_t{4} << 20;

/// Evenly spaced codes over a float32 tensor's range, shifted so that zero is exact.
class Quantised final : public ElementSource {
 public:
  Quantised(const SourcePtr& values, DType stored, const std::string& label)
      : ElementSource({values}, values->size() / 4, size_of(stored)),
        last_code_(stored == DType::kUInt8 ? UINT8_MAX : UINT16_MAX) {
    double low = HUGE_VAL;
    double high = -HUGE_VAL;
    std::vector<float> block(kBlockBytes / 4);
    for_each_block(values->size(), kBlockBytes, [&](std::uint64_t at, std::size_t size) {
      const ByteSpan bytes = std::as_writable_bytes(std::span(block)).first(size);
      values->read(at, bytes);
      if (!all_finite(DType::kFloat32, bytes.data(), size / 4))
        fail("{} holds NaN or infinity, which {} codes cannot stand for", label, name_of(stored));
      const auto [least, most] = std::ranges::minmax(std::span(block).first(size / 4));
      low = std::min<double>(low, least);
      high = std::max<double>(high, most);
    });
    if (low <= high) minimum = low;
    if (low < high) scale = (high - low) / last_code_;
    if (low < 0 && high > 0) minimum = -std::round(-low / scale) * scale;
  }

  double minimum = 0;
  double scale = 1;

 private:
  void compute(std::uint64_t first, std::size_t count, std::byte* out) const override {
    for_each_block(count, kBlockBytes / 4, [&](std::uint64_t at, std::size_t size) {
      const std::string values = read_range(*inputs()[0], 4 * (first + at), 4 * size);
      for (std::size_t i = 0; i < size; ++i) {
        const auto code = static_cast<std::uint16_t>(
            std::lrint(std::clamp((load<float>(&values[4 * i]) - minimum) / scale, 0.0, last_code_)));
        std::memcpy(out + (at + i) * element_size(), &code, element_size());
      }
    });
  }

  double last_code_;
};

DType browser_dtype(DType dtype) {
  if (dtype == DType::kBool || !can_widen(dtype)) return dtype;
  return is_integer(dtype) ? DType::kInt32 : DType::kFloat32;
}

/// Returns the weight's bytes, and completes its entry in the manifest.
SourcePtr encode(const Tensor& tensor, std::optional<DType> quantise, const std::string& label, const Value& entry) {
  const DType dtype = browser_dtype(tensor.dtype);
  entry.add("dtype", name_of(dtype));
  if (dtype == DType::kString) {
    std::string bytes;
    for (const std::string& string : tensor.strings()) {
      append(bytes, static_cast<std::uint32_t>(string.size()));
      bytes += string;
    }
    return memory_source(std::move(bytes));
  }
  if (dtype != DType::kFloat32 || !quantise) return converted(tensor.source, tensor.dtype, dtype, label);
  const Value quantization = Value::map({{"dtype", name_of(*quantise)}, {"original_dtype", "float32"}});
  entry.add("quantization", quantization);
  if (quantise == DType::kFloat16) return converted(tensor.source, tensor.dtype, DType::kFloat16, label);
  const auto codes =
      std::make_shared<Quantised>(converted(tensor.source, tensor.dtype, dtype, label), *quantise, label);
  quantization.add("min", codes->minimum);
  quantization.add("scale", codes->scale);
  return codes;
}

void check_fits_topology(const Checkpoint& checkpoint, const Value& model) {
  const auto tensors = checkpoint.by_name();
  const bool keeps_optimizer = std::ranges::count(checkpoint.tensors, Role::kOptimizer, &Tensor::role) > 0;
  for (const Value& group : model["weightsManifest"].items()) {
    for (const Value& weight : group["weights"].items()) {
      if (!tensors.contains(weight["name"].str()) && !(is_of_optimizer(weight) && !keeps_optimizer))
        fail("the TF.js model needs the weight {}, so it cannot be dropped or renamed", quote(weight["name"].str()));
    }
  }
}

}  // namespace

OutputPlan write(const Checkpoint& checkpoint, const Target& target) {
  Value model = Value::map();
  std::vector<Tensor> tensors = checkpoint.tensors;
  const auto* from_keras = checkpoint.origin_as<keras::KerasOrigin>();
  if (const auto* own = checkpoint.origin_as<ModelOrigin>()) {
    check_fits_topology(checkpoint, own->model);
    model = own->model.shallow_copy();
  } else if (from_keras && !from_keras->config.is_null()) {
    LayersModel layers = with_context(checkpoint.path, [&] { return layers_model_from_keras(checkpoint); });
    if (layers.has_clipped_relu)
      target.observer.note("took clipped_relu for DeepSpeech's, a ReLU that is capped at 20");
    model = Value::map({{"format", "layers-model"}, {"convertedBy", "tensorkeep"}, {"modelTopology", layers.topology}});
    tensors = std::move(layers.weights);
  } else {
    target.observer.note(
        "wrote weights with no topology, for tf.io.loadWeights: only a Keras model becomes a TF.js model");
  }

  const Value entries = Value::list();
  std::vector<SourcePtr> parts;
  std::vector<std::string> cast;
  for (const Tensor& tensor : tensors) {
    entries.push_back(Value::map({{"name", tensor.name}, {"shape", Value::list_of(tensor.shape)}}));
    if (tensor.role == Role::kOptimizer) entries.items().back().add("group", "optimizer");
    parts.push_back(encode(tensor, target.quantise, text("{}: tensor {}", checkpoint.path, quote(tensor.name)),
                           entries.items().back()));
    if (browser_dtype(tensor.dtype) != tensor.dtype) cast.push_back(tensor.name);
  }
  if (!cast.empty())
    target.observer.note(text("converted to float32 or int32, the only number types of TF.js: {}", some_of(cast)));

  const SourcePtr data = concatenate(std::move(parts));
  const std::uint64_t shard_size = target.shard_size.value_or(kDefaultShardBytes);
  const std::uint64_t shards = (data->size() + shard_size - 1) / shard_size;
  const std::string stem =
      base_name(target.path) == "model.json" ? "group1" : without_suffix(base_name(target.path), ".json");
  OutputPlan plan;
  const Value paths = Value::list();
  for_each_block(data->size(), shard_size, [&](std::uint64_t at, std::size_t size) {
    paths.push_back(text("{}-shard{}of{}.bin", stem, at / shard_size + 1, shards));
    plan.add(join_path(folder_of(target.path), paths.items().back().str()), Layout(slice(data, at, size)));
  });
  model.set("weightsManifest", Value::list({Value::map({{"paths", paths}, {"weights", entries}})}));
  if (!checkpoint.metadata.empty()) {
    const Value user =
        model["userDefinedMetadata"].has_node() ? model["userDefinedMetadata"].shallow_copy() : Value::map();
    user.set("tensorkeep", metadata_to_json(checkpoint));
    model.set("userDefinedMetadata", user);
  }
  plan.add(target.path, Layout(to_json(model)));
  plan.supersedes = [stem](const std::string& name) {
    static const Pattern kShard(R"(-shard\d+of\d+\.bin$)");
    return name.starts_with(stem) && kShard.match(name.substr(stem.size()));
  };
  return plan;
}

}  // namespace tensorkeep::tfjs
