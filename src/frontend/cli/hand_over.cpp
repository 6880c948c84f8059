#include "frontend/cli/hand_over.h"

#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "core/platform.h"
#include "frontend/cli/terminal.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {

void hand_over_to_python(char** argv) {
  // In a wheel this program lies in the package, and the launcher, which lies beside the script, gives its own path.
  std::filesystem::path script = std::filesystem::path(platform::program_path()).replace_filename("tensorkeep-py");
  if (!std::filesystem::exists(script) && argv[0][0] == '/')
    script = std::filesystem::path(argv[0]).replace_filename("tensorkeep-py");
  execv(script.c_str(), argv);
  say(
      text("running a model or opening a URL needs the Python package, and {} cannot be started: {}\n  hint: install "
           "tensorkeep with pip, and use the command that comes with it",
           script.string(), std::strerror(errno)));
}

}  // namespace tensorkeep::cli
