#pragma once

#include "tensorkeep/formats/format.h"

namespace tensorkeep {

/// Reads zip, legacy, TorchScript and distributed checkpoints, and bare pickles of NumPy arrays. Writes zip.
Format torch_format();

namespace torch {

/// The members of a TorchScript archive that are not its tensors or their pickle: the code and its constants.
struct ScriptOrigin final : Origin {
  std::vector<std::pair<std::string, SourcePtr>> members;
  std::vector<std::string> tensors;

  std::string summary() const override { return "the TorchScript code"; }
};

/// The member that holds our metadata. PyTorch ignores it.
inline constexpr std::string_view kMetadataMember = ".data/tensorkeep.json";

bool is_torch_zip(const ZipReader& zip);
Checkpoint read_zip(const ZipReader& zip);

bool is_distributed_metadata(const Value& unpickled);
Checkpoint read_distributed(const Input& input, const Value& metadata);

OutputPlan write_zip(const Checkpoint& checkpoint, const Target& target);

/// "FloatStorage" and the like. Newer dtypes have no storage class.
std::optional<DType> dtype_of_storage(std::string_view class_name);
std::optional<std::string_view> storage_class(DType dtype);
bool holds(DType dtype);

}  // namespace torch
}  // namespace tensorkeep
