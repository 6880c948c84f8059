#pragma once

#include "inference/networks/private_folder.h"
#include "tensorkeep/inference/networks/networks.h"

namespace tensorkeep {

/// Whether its features are left to Transformers to compute.
bool has_foreign_extractor(const Networks& networks, FileSystem& fs);

/// If `networks.path` is a Hugging Face folder, or a run of those: loads it with the chosen weights, and says in
/// `networks` where its side files are. For anything else it gives no parts.
ModelParts open_pretrained(Networks& networks, PrivateFolder& scratch, const NetworkOptions& options,
                           const Runtime& runtime, const Context& context);

}  // namespace tensorkeep
