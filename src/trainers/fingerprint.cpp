#include <array>

#include "core/pattern.h"
#include "formats/claims.h"
#include "io/crc.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "trainers/trainers.h"

// Users' scores and pins are stored under the fingerprint, so it is a part of the run format. That is why this file
// has tables of its own for which file is sampled: they must stay as they are while those in conventions/ grow.

namespace tensorkeep {
namespace {

constexpr std::array kSampledFiles = {"variables/variables.index",
                                      "saved_model.pb",
                                      "saved_model.pbtxt",
                                      "model.safetensors",
                                      "model.safetensors.index.json",
                                      "adapter_model.safetensors",
                                      "diffusion_pytorch_model.safetensors",
                                      "diffusion_pytorch_model.safetensors.index.json",
                                      "pytorch_model.bin",
                                      "pytorch_model.bin.index.json",
                                      "adapter_model.bin",
                                      "flax_model.msgpack",
                                      "tf_model.h5",
                                      ".metadata",
                                      "model.json",
                                      "weights_manifest.json",
                                      "manifest.json"};

bool is_never_sampled(std::string_view name) {
  static const Pattern kState(
      R"((?i)(^|[^a-z])(optim(izer)?|sched(uler)?|scaler|rng|random_states?|training_args|tokenizer|spiece)([^a-z]|$))");
  return kState.search(name).has_value();
}

bool may_be_sampled(std::string_view name) {
  static const Pattern kWeights(
      R"((?i:\.(safetensors|pth?|bin|ckpt|tar|h5|hdf5|keras|np[zy]|msgpack|flax|gguf|onnx|pb|pkl|chkpt|model))$)"
      R"(|(\.index|weights_manifest\.json)$)");
  return kWeights.search(name) && !is_never_sampled(name);
}

/// Empty if no one file stands for the save.
std::string usual_file_of(FileSystem& fs, const std::string& path) {
  if (!fs.is_directory(path)) return main_file_of(fs, path).value_or("");
  for (const char* name : kSampledFiles) {
    if (fs.is_file(join_path(path, name))) return join_path(path, name);
  }
  std::vector<std::string> names;
  std::ranges::copy_if(fs.list(path), std::back_inserter(names), may_be_sampled);
  if (names.size() != 1) return "";
  const std::string only = join_path(path, names[0]);
  if (!fs.is_directory(only)) return main_file_of(fs, only).value_or("");
  const auto inner =
      std::ranges::find_if(kSampledFiles, [&](const char* name) { return fs.is_file(join_path(only, name)); });
  return inner == kSampledFiles.end() ? "" : join_path(only, *inner);
}

std::pair<std::uint64_t, std::string> largest_file_in(FileSystem& fs, const std::string& path, int depth) {
  const FileInfo found = fs.stat(path).value_or(FileInfo());
  if (!found.is_directory) return {found.size, path};
  std::pair<std::uint64_t, std::string> largest;
  if (depth == 0) return largest;
  for (const std::string& name : fs.list(path)) {
    if (!is_never_sampled(name) || name.starts_with("model"))
      largest = std::max(largest, largest_file_in(fs, join_path(path, name), depth - 1));
  }
  return largest;
}

}  // namespace

std::uint32_t fingerprint_of(FileSystem& fs, const std::string& path) {
  constexpr std::uint64_t kSamples = 16;
  constexpr std::uint64_t kSampleBytes = 4096;
  std::string sampled = usual_file_of(fs, path);
  // An index of shards is the same in every training of one model.
  if (sampled.empty() || sampled.ends_with(".index.json") || sampled.ends_with("/.metadata"))
    sampled = largest_file_in(fs, path, 2).second;
  if (!fs.is_file(sampled)) return 0;
  const SourcePtr file = fs.open(sampled);
  const std::uint64_t size = std::min(kSampleBytes, file->size());
  auto sum = static_cast<std::uint32_t>(file->size());
  for (std::uint64_t i = 0; i <= kSamples; ++i)
    sum = crc(Crc::kCastagnoli, bytes_of(read_range(*file, (file->size() - size) * i / kSamples, size)), sum);
  return sum;
}

}  // namespace tensorkeep
