#pragma once

#include <optional>
#include <string>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

struct TransducerFiles {
  std::string encoder;
  /// Empty where the joiner holds it.
  std::string decoder;
  std::string joiner;
};

/// From any one of a transducer's ONNX files, or their folder. Their names differ only in the word for the part:
/// "encoder-epoch-30-avg-9.int8.onnx", "joiner-epoch-30-avg-9.int8.onnx"; or "encoder-model.onnx" and
/// "decoder_joint-model.onnx". Of a folder's it takes the one that is not quantised, and throws Error if several are.
std::optional<TransducerFiles> find_transducer(FileSystem& fs, const std::string& path);

}  // namespace tensorkeep
