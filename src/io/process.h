#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/observer.h"
#include "tensorkeep/core/source.h"

namespace tensorkeep {

/// A nameless file, for handing to a child process. Holes in it take no space.
class ScratchFile {
 public:
  explicit ScratchFile(std::string_view content = {});
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile();

  int descriptor() const { return fd_; }
  /// What it holds now. The result may outlive this object.
  SourcePtr content() const;

 private:
  int fd_;
};

/// A verified copy in a nameless temporary file, which has a descriptor.
SourcePtr spool(const Source& source);

struct ExitStatus {
  int code = 0;
  int signal = 0;
};

/// Runs a program, with no shell, and waits for it. The child's descriptor i is `descriptors[i]`, unless that is -1.
/// If the observer cancels, the child is terminated.
ExitStatus run_process(const std::vector<std::string>& command, const std::vector<int>& descriptors,
                       const Observer& observer);

/// The folder of the program or shared library that holds this code.
std::string own_folder();

}  // namespace tensorkeep
