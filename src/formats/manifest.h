#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "conventions/roles.h"
#include "formats/format.h"

// One step of our own run directory: safetensors files, and a manifest. docs/run-format.md describes it.

namespace tensorkeep {

/// Opens a step by its manifest.
Format manifest_format();

inline constexpr std::string_view kManifestName = "manifest.json";
inline constexpr std::int64_t kStepVersion = 1;

/// What one rank writes of a step. The tree of a rank after the first is a map, by path, of what differs from rank 0's.
struct StepPart {
  Checkpoint checkpoint;
  int rank = 0;
};

/// Writes a rank's safetensors file, durably, and returns its receipt: what it holds, with checksums.
Value write_step_part(const std::string& folder, const StepPart& part, const Context& context);

/// Merges the receipts of all ranks, and writes the manifest durably. Throws MismatchError if they leave a hole.
void write_manifest(const std::string& folder, std::int64_t step, double time, const std::vector<Value>& receipts,
                    FileSystem& fs);

/// Whether the step in `folder` can be read, and has the model weights that the receipts describe.
bool has_same_weights(const std::string& folder, const std::vector<Value>& receipts, FileSystem& fs);

/// The model tensors in which a receipt records NaN or +infinity.
std::vector<std::string> diverged_tensors(const Value& receipt);

/// CRC-32C.
std::uint32_t crc_of(std::string_view bytes);
/// JSON whose last member is the checksum of the text before it. unseal() throws DamagedError.
std::string sealed(const Value& object);
Value unseal(std::string_view json);

}  // namespace tensorkeep
