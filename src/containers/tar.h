#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/layout.h"

namespace tensorkeep {

bool looks_like_tar(std::string_view head);

struct TarMember {
  /// Without a leading "./".
  std::string name;
  /// Null for a link, a sparse file or a device.
  SourcePtr content;
};

/// The files of a ustar, GNU or PAX archive, where they lie. Of two with one name, the later counts. Throws
/// DamagedError.
std::vector<TarMember> read_tar(const SourcePtr& archive);

/// A PAX archive. Each name gets a leading "./".
Layout tar_of(const std::vector<std::pair<std::string, Layout>>& members);

}  // namespace tensorkeep
