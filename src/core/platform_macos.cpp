#include <crt_externs.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stdio.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <filesystem>

#include "core/platform.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::platform {
namespace {

template <class T>
std::optional<T> kernel_value(const char* name) {
  T value{};
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? std::optional(value) : std::nullopt;
}

std::vector<std::string> environment_of(pid_t process) {
  std::string block(kernel_value<int>("kern.argmax").value_or(0), '\0');
  std::size_t size = block.size();
  std::array<int, 3> name{CTL_KERN, KERN_PROCARGS2, process};
  if (sysctl(name.data(), name.size(), block.data(), &size, nullptr, 0) != 0 || size < sizeof(int)) return {};
  // The count of the arguments, the program's path, padding, the arguments, and then the variables.
  int arguments = 0;
  std::copy_n(block.data(), sizeof arguments, reinterpret_cast<char*>(&arguments));
  const std::string_view all = std::string_view(block).substr(sizeof arguments, size - sizeof arguments);
  const std::size_t start = all.find_first_not_of('\0', all.find('\0'));
  const std::vector<std::string_view> words = split(all.substr(std::min(start, all.size())), '\0');
  std::vector<std::string> variables;
  for (std::size_t i = std::max(arguments, 0); i < words.size() && !words[i].empty(); ++i)
    variables.emplace_back(words[i]);
  return variables;
}

}  // namespace

int flush(int fd) {
  // Here fsync() leaves the data in the drive's cache. It is all that some network file systems have.
  if (fcntl(fd, F_FULLFSYNC) == 0) return 0;
  return errno == ENOTSUP || errno == EOPNOTSUPP || errno == EINVAL || errno == ENOTTY ? fsync(fd) : -1;
}

int reserve(int fd, std::uint64_t size) {
  fstore_t room{.fst_flags = F_ALLOCATEALL, .fst_posmode = F_PEOFPOSMODE, .fst_length = static_cast<off_t>(size)};
  return fcntl(fd, F_PREALLOCATE, &room) < 0 ? -1 : ftruncate(fd, room.fst_length);
}

int open_uncached(const char* path) {
  const int fd = open(path, O_WRONLY | O_CLOEXEC);
  if (fd >= 0) fcntl(fd, F_NOCACHE, 1);
  return fd;
}

int rename_exclusively(const char* from, const char* to) { return renamex_np(from, to, RENAME_EXCL); }

int create_scratch_file() {
  const char* const folder = std::getenv("TMPDIR");
  std::string name = text("{}/tensorkeep-XXXXXX", folder && *folder ? folder : "/tmp");
  const int fd = mkostemp(name.data(), O_CLOEXEC);
  if (fd >= 0) unlink(name.c_str());
  return fd;
}

bool is_in_user_space(int fd) {
  struct statfs mount{};
  return fstatfs(fd, &mount) == 0 && contains(mount.f_fstypename, "fuse");
}

std::string path_of_descriptor(int fd) { return text("/dev/fd/{}", fd); }

timespec modification_time(const struct stat& status) { return status.st_mtimespec; }

void set_modification_time(struct stat& status, timespec time) { status.st_mtimespec = time; }

std::uint64_t most_open_files() { return kernel_value<int>("kern.maxfilesperproc").value_or(OPEN_MAX); }

void prefer_huge_pages(void* /*memory*/, std::size_t /*size*/) {}

void keep_from_children(void* memory, std::size_t size) { minherit(memory, size, VM_INHERIT_NONE); }

std::uint64_t available_memory(const std::string& /*root*/) {
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  if (host_statistics64(mach_host_self(), HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count) !=
      KERN_SUCCESS)
    return kernel_value<std::uint64_t>("hw.memsize").value_or(0) / 2;
  return (std::uint64_t{pages.free_count} + pages.inactive_count) * vm_kernel_page_size;
}

MemoryUse memory_use() {
  mach_task_basic_info_data_t task{};
  mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
  task_info(mach_task_self(), MACH_TASK_BASIC_INFO, reinterpret_cast<task_info_t>(&task), &count);
  return {task.resident_size, task.resident_size_max};
}

std::optional<int> allowed_cores() { return kernel_value<int>("hw.activecpu"); }

bool has_arm_crc() { return kernel_value<int>("hw.optional.armv8_crc32") == 1; }

std::string program_path() {
  std::error_code ignored;
  return std::filesystem::canonical(invoked_path(), ignored);
}

std::string invoked_path() {
  std::array<char, PATH_MAX> path{};
  auto size = static_cast<std::uint32_t>(path.size());
  return _NSGetExecutablePath(path.data(), &size) == 0 ? path.data() : "";
}

std::string module_path() {
  Dl_info symbol{};
  return dladdr(reinterpret_cast<void*>(&module_path), &symbol) != 0 ? symbol.dli_fname : program_path();
}

char** environment() { return *_NSGetEnviron(); }

std::vector<std::string> parents_environment() {
  const std::vector<std::string> variables = environment_of(getppid());
  // Those of Apple's own shells are hidden. Such a shell is no launcher, and has passed them on.
  return variables.empty() ? environment_of(getpid()) : variables;
}

std::optional<std::string> process_space() {
  const auto boot = kernel_value<std::array<char, 64>>("kern.bootsessionuuid");
  return boot ? std::optional<std::string>(boot->data()) : std::nullopt;
}

}  // namespace tensorkeep::platform
