#pragma once

#include "formats/format.h"

namespace tensorkeep {

/// Reads zip, legacy, TorchScript and distributed checkpoints, and bare pickles of NumPy arrays. Writes zip.
Format torch_format();

namespace torch {

/// Starts the keys under which the root of a frozen module's tree holds its constants, as its code names them.
inline constexpr std::string_view kConstantPrefix = "CONSTANTS.c";

/// The members of a TorchScript archive that are not its listed tensors or their pickles.
struct ScriptOrigin final : Origin {
  std::vector<std::pair<std::string, SourcePtr>> members;
  std::vector<std::string> tensors;
  bool lists_constants = false;

  std::string summary() const override { return "the TorchScript code"; }
  /// The storages of the constants that are not listed, as bytes.
  std::vector<Tensor> constants() const override;
};

/// The member that holds our metadata. PyTorch ignores it.
inline constexpr std::string_view kMetadataMember = ".data/tensorkeep.json";

bool is_torch_zip(const ZipReader& zip);
Checkpoint read_zip(const ZipReader& zip);

/// A folder with ".metadata", as `torch.distributed.checkpoint` saves it.
Format distributed_format();
Checkpoint read_distributed(const Input& input);

OutputPlan write_zip(const Checkpoint& checkpoint, const Target& target);
/// What torch.save writes for one value, which may be None. Its tensors are in `checkpoint`.
Layout zip_of(const Value& value, const Checkpoint& checkpoint);

/// PyTorch counts a pair of 4-bit floats as one element. We count each, as safetensors and ONNX do.
inline constexpr std::string_view kFloat4Pairs = "float4_e2m1fn_x2";

/// "FloatStorage" and the like. Newer dtypes have no storage class.
std::optional<DType> dtype_of_storage(std::string_view class_name);
std::optional<std::string_view> storage_class(DType dtype);
bool holds(DType dtype);

}  // namespace torch
}  // namespace tensorkeep
