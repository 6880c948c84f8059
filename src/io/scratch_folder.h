#pragma once

#include <string>

#include "io/partial_outputs.h"
#include "io/paths.h"
#include "tensorkeep/core/error.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// A hidden folder beside an output, for trial versions of it. It goes, with all in it, when this object does.
class ScratchFolder {
 public:
  ScratchFolder(FileSystem& fs, const std::string& output) : fs_(fs), folder_(temporary_path_for(output)) {}
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    try {
      fs_.remove(folder_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): litter is no reason to fail.
    }
  }

  std::string path_of(std::string_view name) const { return join_path(folder_, name); }

 private:
  FileSystem& fs_;
  std::string folder_;
};

}  // namespace tensorkeep
