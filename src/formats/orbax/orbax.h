#pragma once

#include <optional>
#include <set>

#include "formats/claims.h"
#include "formats/format.h"

namespace tensorkeep {

/// One item of an Orbax checkpoint: a folder with "_METADATA", and a zarr array for each leaf of its tree.
Format orbax_format();

namespace orbax {

inline constexpr std::string_view kTreeFile = "_METADATA";

/// The item that `folder` holds, or what it lacks as a step. `names` are the folder's.
std::optional<Claim> find_claim(FileSystem& fs, const std::string& folder, const std::set<std::string>& names);

}  // namespace orbax
}  // namespace tensorkeep
