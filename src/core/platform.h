#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// All that POSIX does not give. platform_linux.cpp and platform_macos.cpp each define it.

namespace tensorkeep::platform {

// Files. As system calls do, those that give an int give -1 and set `errno` when they fail.

/// Returns once the file, or the folder's names, would survive a loss of power.
int flush(int fd);
/// Gives an empty file this size, and the room for it.
int reserve(int fd, std::uint64_t size);
/// Opens a file for writes that pass by the cache, and must be aligned.
int open_uncached(const char* path);
/// Fails with EEXIST if `to` exists.
int rename_exclusively(const char* from, const char* to);
/// Creates a file without a name, in memory if the system can.
int create_scratch_file();
/// Whether the file lies on a FUSE mount.
bool is_in_user_space(int fd);
/// A path that opens what the descriptor has open.
std::string path_of_descriptor(int fd);
timespec modification_time(const struct stat& status);
void set_modification_time(struct stat& status, timespec time);
/// The highest limit on open files that is worth asking for.
std::uint64_t most_open_files();

// Memory and processors

void prefer_huge_pages(void* memory, std::size_t size);
/// A forked process will not have this memory.
void keep_from_children(void* memory, std::size_t size);
/// Bytes that this process can still take without swapping, or being killed for passing a limit of its job or
/// container. `root` is where Linux's "/proc" and "/sys" lie.
std::uint64_t available_memory(const std::string& root = "");

struct MemoryUse {
  std::uint64_t resident = 0;
  std::uint64_t peak = 0;
};
MemoryUse memory_use();

/// How many this process may run on. Nothing if that is not known.
std::optional<int> allowed_cores();
bool has_arm_crc();

// Processes

std::string program_path();
/// The same as it was started, through any symbolic links. It may be relative.
std::string invoked_path();
/// Of the program or shared library that holds this code.
std::string module_path();
char** environment();
/// "NAME=value", as the parent was started with them. Empty if they are those of another user, such as SLURM's.
std::vector<std::string> parents_environment();
/// Equal for processes that know each other's ids: those of one boot of one machine, in one container.
std::optional<std::string> process_space();

}  // namespace tensorkeep::platform
