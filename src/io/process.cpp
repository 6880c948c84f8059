#include "io/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "core/platform.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {
namespace {

[[noreturn]] void system_failure(std::string_view action, int code = errno) {
  throw IoError(text("cannot {}: {}", action, std::generic_category().message(code)), code);
}

void write_all(int fd, std::string_view bytes, std::string_view action = "write a temporary file") {
  while (!bytes.empty()) {
    const ssize_t count = write(fd, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) system_failure(action);
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

SourcePtr reopened(int fd) {
  SourcePtr file = local_file_system()->open(platform::path_of_descriptor(fd));
  // That keeps it open. It could not be opened by its path a second time.
  file->descriptor();
  return file;
}

pid_t spawn(const std::vector<std::string>& command, const std::vector<int>& descriptors) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (std::size_t i = 0; i < descriptors.size(); ++i) {
    if (descriptors[i] >= 0) posix_spawn_file_actions_adddup2(&actions, descriptors[i], static_cast<int>(i));
  }
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& argument : command) arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), platform::environment());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) system_failure("run " + quote(command[0]), error);
  return child;
}

}  // namespace

ScratchFile::ScratchFile(std::string_view content) : fd_(platform::create_scratch_file()) {
  if (fd_ < 0) system_failure("create a temporary file");
  write_all(fd_, content);
  // On macOS, whoever opens it again shares this position.
  lseek(fd_, 0, SEEK_SET);
}

ScratchFile::~ScratchFile() { close(fd_); }

SourcePtr ScratchFile::content() const { return reopened(fd_); }

SourcePtr spool(const Source& source) {
  const char* const stated = std::getenv("TMPDIR");
  const std::string folder = stated && *stated ? stated : "/tmp";
  const std::string action = text("unpack {} in {}, which TMPDIR chooses", human_size(source.size()), folder);
  std::string name = join_path(folder, "tensorkeep-XXXXXX");
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) system_failure(action);
  unlink(name.c_str());
  const auto close_file = [](const int* opened) { close(*opened); };
  const std::unique_ptr<const int, decltype(close_file)> closer(&descriptor);
  for_each_block(source.size(), std::size_t{1} << 20, [&](std::uint64_t at, std::size_t size) {
    write_all(descriptor, read_range(source, at, size), action);
  });
  source.verify();
  return reopened(descriptor);
}

ExitStatus run_process(const std::vector<std::string>& command, const std::vector<int>& descriptors,
                       const Observer& observer) {
  const pid_t child = spawn(command, descriptors);
  int status = 0;
  try {
    for (pid_t ended = 0; ended != child;) {
      ended = waitpid(child, &status, observer.on_progress ? WNOHANG : 0);
      if (ended < 0 && errno != EINTR) system_failure("wait for " + quote(command[0]));
      if (ended != 0) continue;
      observer.progress(0, 0);
      usleep(10'000);
    }
  } catch (...) {
    if (waitpid(child, &status, WNOHANG) == 0 && kill(child, SIGTERM) == 0) waitpid(child, &status, 0);
    throw;
  }
  return WIFSIGNALED(status) ? ExitStatus{.signal = WTERMSIG(status)} : ExitStatus{.code = WEXITSTATUS(status)};
}

std::string own_folder() {
  std::error_code ignored;
  return std::filesystem::canonical(platform::module_path(), ignored).parent_path();
}

}  // namespace tensorkeep
