#include "tensorkeep/core/text.h"
#include "tensorkeep/formats/deeplearn.h"
#include "tensorkeep/formats/flax.h"
#include "tensorkeep/formats/format.h"
#include "tensorkeep/formats/gguf.h"
#include "tensorkeep/formats/keras/keras.h"
#include "tensorkeep/formats/manifest.h"
#include "tensorkeep/formats/numpy.h"
#include "tensorkeep/formats/onnx.h"
#include "tensorkeep/formats/safetensors.h"
#include "tensorkeep/formats/shard_index.h"
#include "tensorkeep/formats/tf/checkpoint.h"
#include "tensorkeep/formats/tf/graph_file.h"
#include "tensorkeep/formats/tfjs/tfjs.h"
#include "tensorkeep/formats/torch/torch.h"

namespace tensorkeep {

std::span<const Format> formats() {
  // Those with a magic number come first, then JSON, then those that can only be told by their structure.
  // clang-format off
  static const std::vector<Format> kFormats = {
      safetensors_format(),
      torch_format(),
      keras_format(),
      npz_format(),
      gguf_format(),
      tf_format(),
      manifest_format(),
      shard_index_format(),
      tfjs_format(),
      deeplearn_format(),
      flax_format(),
      onnx_format(),
      graph_format(),
  };
  // clang-format on
  return kFormats;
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
