#pragma once

#include <memory>

#include "trainers/logs/digest.h"
#include "trainers/logs/find.h"

namespace tensorkeep {

/// The logs at a path that the user names.
std::vector<LogSource> sources_at(FileSystem& fs, const std::string& path, const Listing& listing);

/// Reads all of a log. With `rows_to_keep`, the digest has `all_rows`, up to that many.
std::unique_ptr<LogDigest> digest_of(FileSystem& fs, const LogSource& source, const Listing& listing,
                                     const RunOptions& options, std::size_t rows_to_keep = 0);

}  // namespace tensorkeep
