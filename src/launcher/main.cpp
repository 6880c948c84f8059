// What a wheel installs as `tensorkeep`. The real command lies in the Python package, beside the libraries that it
// needs.

#include <glob.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <set>

#include "core/platform.h"

namespace {

namespace fs = std::filesystem;

std::string as_literal_pattern(const std::string& path) {
  std::string pattern;
  for (const char c : path) (pattern += std::strchr("*?[\\", c) ? "\\" : "") += c;
  return pattern;
}

/// Where pip may have put the package, if it put the commands into `prefix`/bin.
std::set<fs::path> commands_under(const fs::path& prefix) {
  std::set<fs::path> found;
  for (const char* packages : {"/lib*/python*/*-packages", ""}) {
    glob_t matches{};
    const std::string pattern = as_literal_pattern(prefix) + packages + "/tensorkeep/tensorkeep-native";
    glob(pattern.c_str(), 0, nullptr, &matches);
    std::error_code ignored;
    for (std::size_t i = 0; i < matches.gl_pathc; ++i) found.insert(fs::canonical(matches.gl_pathv[i], ignored));
    globfree(&matches);
  }
  return found;
}

/// Where it was installed. pipx and users make links to that place, and uv may make it a link into its cache.
fs::path installed_path() {
  fs::path installed = tensorkeep::platform::program_path();
  std::error_code error;
  for (fs::path step = fs::absolute(tensorkeep::platform::invoked_path(), error); !error;) {
    const fs::path folder = fs::canonical(step.parent_path(), error);
    if (fs::exists(folder / "tensorkeep-py", error)) installed = folder / step.filename();
    step = folder / fs::read_symlink(step, error);
  }
  return installed;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  std::string own = installed_path();
  argv[0] = own.data();
  const fs::path folder = fs::path(own).parent_path();
  const std::set<fs::path> commands = commands_under(folder.parent_path());
  if (commands.size() == 1) execv(commands.begin()->c_str(), argv);
  // Python knows which package is ours, and runs the same code; it only starts later.
  const fs::path script = folder / "tensorkeep-py";
  execv(script.c_str(), argv);
  std::fprintf(stderr,
               "tensorkeep: %s cannot be started: %s\n  hint: the command works only where pip put it; link to it, and "
               "do not copy it\n",
               script.c_str(), std::strerror(errno));
  return 2;
}
