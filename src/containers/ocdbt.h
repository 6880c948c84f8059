#pragma once

#include <functional>
#include <map>
#include <string>

#include "tensorkeep/core/source.h"

namespace tensorkeep {

inline constexpr std::string_view kOcdbtManifest = "manifest.ocdbt";

/// Opens a file by its path within the database. It is called once for each.
using OpenDataFile = std::function<SourcePtr(const std::string& path)>;

/// The keys and values of the newest version of TensorStore's OCDBT, a B+tree. Reads the nodes and checks their
/// checksums; the values, which have none, stay unread. Throws DamagedError.
std::map<std::string, SourcePtr> read_ocdbt(const OpenDataFile& open);

}  // namespace tensorkeep
