#include "frontend/cli/hand_over.h"

#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "frontend/cli/terminal.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {

void hand_over_to_python(char** argv) {
  const std::filesystem::path script =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("tensorkeep-py");
  execv(script.c_str(), argv);
  say(
      text("running a model or opening a URL needs the Python package, and {} cannot be started: {}\n  hint: install "
           "tensorkeep with pip, and use the command that comes with it",
           script.string(), std::strerror(errno)));
}

}  // namespace tensorkeep::cli
