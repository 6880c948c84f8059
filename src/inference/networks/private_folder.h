#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>

#include "io/paths.h"
#include "tensorkeep/core/error.h"

namespace tensorkeep {

/// A temporary folder that only this user can read. It is made when it is first needed, and goes with this object.
class PrivateFolder {
 public:
  PrivateFolder() = default;
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;
  ~PrivateFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string path_of(const std::string& name) {
    if (path_.empty()) {
      std::string pattern = std::filesystem::temp_directory_path() / "tensorkeep-XXXXXX";
      if (!mkdtemp(pattern.data())) throw IoError(pattern + ": cannot create the folder", errno);
      path_ = pattern;
    }
    return join_path(path_, name);
  }

 private:
  std::string path_;
};

}  // namespace tensorkeep
