#include "tensorkeep/containers/hdf5_worker.h"

#include <csignal>

#include "io/paths.h"
#include "io/process.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {
namespace {

std::string& configured_worker() {
  static std::string path;
  return path;
}

std::string find_worker() {
  const std::string beside = join_path(own_folder(), "tensorkeep-h5");
  for (const std::string& path : {beside, configured_worker()}) {
    if (!path.empty() && local_file_system()->is_file(path)) return path;
  }
  throw IoError(text("HDF5 files need the program {}, which is missing\n  hint: install tensorkeep again", beside),
                ENOENT);
}

}  // namespace

bool set_hdf5_worker(std::string path) {
  configured_worker() = std::move(path);
  return true;
}

SourcePtr run_hdf5_worker(const std::vector<std::string>& arguments, int input, int extra) {
  std::vector<std::string> command{find_worker()};
  command.insert(command.end(), arguments.begin(), arguments.end());
  const ScratchFile output;
  const ScratchFile errors;
  const ExitStatus status = run_process(command, {input, output.descriptor(), errors.descriptor(), extra}, {});
  if (status.signal == SIGXCPU) damaged("the HDF5 structure is damaged: the HDF5 library does not get through it");
  if (status.signal == SIGSEGV || status.signal == SIGBUS || status.signal == SIGABRT || status.signal == SIGFPE) {
    damaged("the HDF5 structure is damaged: the HDF5 library crashes on it");
  }
  if (status.signal != 0) throw IoError(text("the HDF5 worker was stopped by signal {}", status.signal), EINTR);
  if (status.code == 1) damaged("{}", trim(read_all(*errors.content())));
  if (status.code != 0) fail("{}", trim(read_all(*errors.content())));
  return output.content();
}

}  // namespace tensorkeep
