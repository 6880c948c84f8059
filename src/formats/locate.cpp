#include "formats/locate.h"

#include <array>

#include "core/pattern.h"
#include "formats/tf/checkpoint.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// What makes a folder one model, in order of preference.
constexpr std::array kModelFiles = {"variables/variables.index",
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

constexpr std::array kExtensions = {".safetensors", ".pt",    ".pth", ".bin",   ".ckpt",    ".tar",  ".h5",
                                    ".hdf5",        ".keras", ".npz", ".npy",   ".msgpack", ".flax", ".gguf",
                                    ".onnx",        ".pb",    ".pkl", ".chkpt", ".model"};

}  // namespace

std::optional<std::string> find_main_file(FileSystem& fs, const std::string& path) {
  const auto found = fs.stat(path);
  if (!found) return tf::main_file(fs, path);
  if (found->is_directory) {
    for (const char* name : kModelFiles) {
      if (fs.is_file(join_path(path, name))) return join_path(path, name);
    }
    return std::nullopt;
  }
  if (base_name(path).starts_with("saved_model.pb")) return find_main_file(fs, folder_of(path)).value_or(path);
  const auto prefix = tf::prefix_of(path);
  if (!prefix || path.ends_with(".index")) return path;
  const auto main = tf::main_file(fs, *prefix);
  if (!main && contains(base_name(path), ".data-"))
    damaged("{}: its index, {}.index, is missing", path, base_name(*prefix));
  return main.value_or(path);
}

std::optional<std::string> find_checkpoint(FileSystem& fs, const std::string& path) {
  if (auto main = find_main_file(fs, path)) return main;
  std::vector<std::string> names = fs.list(path);
  std::erase_if(names, [](const std::string& name) {
    return is_training_state(name) ||
           !(has_checkpoint_extension(name) || name.ends_with(".index") || name.ends_with("weights_manifest.json"));
  });
  if (names.size() != 1) return std::nullopt;
  return find_main_file(fs, join_path(path, names[0]));
}

std::optional<std::string> find_model_among_parts(FileSystem& fs, const std::string& path) {
  if (auto file = find_checkpoint(fs, path)) return file;
  // SpeechBrain keeps each thing that it restores in a file of its own.
  if (fs.is_file(join_path(path, "model.ckpt"))) return join_path(path, "model.ckpt");
  // Diffusers and Megatron put the weights one folder down.
  std::vector<std::string> folders = fs.list(path);
  if (std::ranges::any_of(
          folders, [](const std::string& name) { return has_checkpoint_extension(name) && !is_training_state(name); }))
    return std::nullopt;
  std::erase_if(folders, [&](const std::string& name) { return !fs.is_directory(join_path(path, name)); });
  if (folders.size() != 1) return std::nullopt;
  const std::string inner = join_path(path, folders[0]);
  const std::string megatrons = join_path(inner, "model_optim_rng.pt");
  return fs.is_file(megatrons) ? megatrons : find_main_file(fs, inner);
}

std::vector<std::string> files_preferred_to(FileSystem& fs, const std::string& folder, std::string_view name) {
  std::vector<std::string> names(kModelFiles.begin(), std::ranges::find(kModelFiles, name));
  std::erase_if(names, [&](const std::string& other) { return !fs.is_file(join_path(folder, other)); });
  return names;
}

bool is_training_state(std::string_view name) {
  static const Pattern kState(
      R"((?i)(^|[^a-z])(optim(izer)?|sched(uler)?|scaler|rng|random_states?|training_args|tokenizer|spiece)([^a-z]|$))");
  return kState.search(name).has_value();
}

bool has_checkpoint_extension(std::string_view name) { return std::ranges::count(kExtensions, extension_of(name)) > 0; }

}  // namespace tensorkeep
