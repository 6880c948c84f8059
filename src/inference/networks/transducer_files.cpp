#include "inference/networks/transducer_files.h"

#include <algorithm>

#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// "encoder.onnx" for "encoder.int8.onnx".
std::string in_full_precision(const std::string& name) {
  return replace_all(replace_all(name, ".int8.", "."), ".fp16.", ".");
}

std::optional<TransducerFiles> files_with(const std::string& encoder, const std::string& folder,
                                          const std::vector<std::string>& names) {
  // A decoder is often published only in full precision.
  const auto sibling = [&](std::string_view part) -> std::string {
    const std::string same = replace_all(encoder, "encoder", part);
    for (const std::string& name : {same, in_full_precision(same)}) {
      if (std::ranges::count(names, name) > 0) return join_path(folder, name);
    }
    return "";
  };
  if (!encoder.ends_with(".onnx") || !contains(encoder, "encoder") || std::ranges::count(names, encoder) == 0)
    return std::nullopt;
  if (const std::string both = sibling("decoder_joint"); !both.empty())
    return TransducerFiles{join_path(folder, encoder), "", both};
  TransducerFiles files{join_path(folder, encoder), sibling("decoder"), sibling("joiner")};
  if (files.joiner.empty()) return std::nullopt;
  if (files.decoder.empty()) fail("{}: it has a joiner, but no {}", folder, replace_all(encoder, "encoder", "decoder"));
  return files;
}

}  // namespace

std::optional<TransducerFiles> find_transducer(FileSystem& fs, const std::string& path) {
  if (!fs.is_directory(path)) {
    if (extension_of(path) != ".onnx") return std::nullopt;
    std::string encoder = base_name(path);
    for (const char* part : {"decoder_joint", "decoder", "joiner"}) encoder = replace_all(encoder, part, "encoder");
    return files_with(encoder, folder_of(path), fs.list(folder_of(path)));
  }
  const std::vector<std::string> names = fs.list(path);
  std::vector<std::string> encoders;
  for (const std::string& name : names) {
    const std::string full = in_full_precision(name);
    const bool is_variant = full != name && files_with(full, path, names);
    if (!is_variant && files_with(name, path, names)) encoders.push_back(name);
  }
  if (encoders.size() > 1)
    fail("{}: it holds several transducers\n  hint: name the encoder of one: {}", path, some_of(encoders, 6));
  return encoders.empty() ? std::nullopt : files_with(encoders[0], path, names);
}

}  // namespace tensorkeep
