#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

struct SaveOptions {
  /// If empty: that of the path's extension, or else the checkpoint's own.
  std::string format;
  /// Replace an existing output.
  bool force = false;
  /// Replace even the files that the checkpoint is read from.
  bool in_place = false;
  /// For safetensors, TensorFlow and TF.js: the most bytes of tensors in one file.
  std::optional<std::uint64_t> shard_size;
  /// For TF.js: float16, uint16 or uint8.
  std::optional<DType> quantise;
  /// A model's folder. The output is the model alone, with that one's names, ties, configuration and tokenizer.
  std::string like;
  /// "R/N" or "auto": N processes make this same call, and each writes some of the output's safetensors files.
  std::string shard;
  /// Settings, or whole side files, in which `like` may differ from the model's own save. "names" keeps the model's
  /// names where `like` has only a configuration.
  std::vector<std::string> may_differ;
};

/// The format that save() would write.
std::string output_format(const Checkpoint& checkpoint, const std::string& path, const SaveOptions& options);

/// Writes a checkpoint atomically and durably, and notes whatever the format could not hold. `path` may be a folder,
/// which then also gets the configuration and tokenizer that lie beside a Hugging Face model. Returns the path that
/// opens the result.
std::string save(Checkpoint checkpoint, const std::string& path, const SaveOptions& options = {},
                 const Context& context = {});

}  // namespace tensorkeep
