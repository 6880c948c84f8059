#include "formats/deeplearn.h"
#include "formats/flax.h"
#include "formats/format.h"
#include "formats/gguf.h"
#include "formats/keras/keras.h"
#include "formats/manifest.h"
#include "formats/nemo.h"
#include "formats/numpy.h"
#include "formats/onnx.h"
#include "formats/orbax/orbax.h"
#include "formats/rank_safetensors.h"
#include "formats/safetensors.h"
#include "formats/shard_index.h"
#include "formats/stable_baselines.h"
#include "formats/tf/checkpoint.h"
#include "formats/tf/graph_file.h"
#include "formats/tfjs/tfjs.h"
#include "formats/torch/torch.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

std::span<const Format> formats() {
  // Those with a magic number come first, then JSON, then those that can only be told by their structure.
  // clang-format off
  static const std::vector<Format> kFormats = {
      manifest_format(),
      rank_safetensors_format(),
      safetensors_format(),
      torch_format(),
      torch::distributed_format(),
      keras_format(),
      stable_baselines_format(),
      nemo_format(),
      npz_format(),
      gguf_format(),
      tf_format(),
      shard_index_format(),
      orbax_format(),
      tfjs_format(),
      deeplearn_format(),
      flax_format(),
      onnx_format(),
      graph_format(),
  };
  // clang-format on
  return kFormats;
}

const Format* find_format(std::string_view name) {
  for (const Format& format : formats()) {
    if (format.name == name) return &format;
  }
  return nullptr;
}

const Format& writable_format(std::string_view name) {
  std::vector<std::string> names;
  for (const Format& format : formats()) {
    if (!format.write) continue;
    if (format.name == lower(name)) return format;
    names.emplace_back(format.name);
  }
  fail("cannot write the format {}\n  hint: give --to one of {}", quote(name), join(names, ", "));
}

}  // namespace tensorkeep
