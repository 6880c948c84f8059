#include "io/partial_outputs.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <ctime>
#include <map>

#include "core/platform.h"
#include "io/crc.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kTemporarySuffix = ".tk-partial";
constexpr double kIdleFileSeconds = 3600;
/// A folder holds a trial output, which an evaluator may be busy with for hours.
constexpr double kIdleFolderSeconds = 24 * 3600;

/// Equal for processes that know each other's ids.
const std::string& this_machine() {
  static const std::string kMachine = [] {
    const auto space = platform::process_space();
    return space ? text("{:08x}", crc(Crc::kCastagnoli, bytes_of(*space))) : random_token();
  }();
  return kMachine;
}

/// "9f3a01bc-4711". For a name of another form, the name itself.
std::string owner_of(const std::string& name) {
  const std::string stem = without_suffix(name, kTemporarySuffix);
  const std::string mark = stem.substr(stem.rfind('.') + 1);
  return std::ranges::count(mark, '-') == 2 ? mark.substr(0, mark.rfind('-')) : name;
}

bool has_lain_idle(FileSystem& fs, const std::string& path, bool owner_may_live) {
  const auto info = fs.stat(path);
  if (!info) return false;
  const double age = static_cast<double>(std::time(nullptr)) - info->modified;
  if (owner_may_live) return !info->is_directory && age > kIdleFolderSeconds;
  return age > (info->is_directory ? kIdleFolderSeconds : kIdleFileSeconds);
}

}  // namespace

bool is_temporary_name(std::string_view name) { return name.starts_with('.') && name.ends_with(kTemporarySuffix); }

std::string temporary_path_for(std::string_view path) {
  constexpr std::size_t kLongestName = 200;
  const std::string name = base_name(path);
  // Some file systems take only whole UTF-8 characters.
  std::size_t kept = std::min(name.size(), kLongestName);
  while (kept > 0 && (name[kept] & 0xc0) == 0x80) --kept;
  return join_path(folder_of(path), text(".{}.{}-{}-{}{}", name.substr(0, kept), this_machine(), getpid(),
                                         random_token(), kTemporarySuffix));
}

std::vector<std::string> abandoned_partials(FileSystem& fs, const std::string& folder,
                                            const std::vector<std::string>& names) {
  std::map<std::string, std::vector<std::string>> by_owner;
  for (const std::string& name : names) {
    if (is_temporary_name(name)) by_owner[owner_of(name)].push_back(name);
  }
  std::vector<std::string> abandoned;
  for (const auto& [owner, owned] : by_owner) {
    const auto fields = split(owner, '-');
    const auto process = fields.size() == 2 && fields[0] == this_machine() ? parse_int(fields[1]) : std::nullopt;
    const auto is_idle = [&](const std::string& name) {
      return has_lain_idle(fs, join_path(folder, name), process.has_value());
    };
    // Signal 0 only asks whether the process exists. If it does, it may yet be a later one with the same id.
    const bool has_ended = process && *process > 0 && ::kill(static_cast<pid_t>(*process), 0) < 0 && errno == ESRCH;
    if (has_ended || std::ranges::all_of(owned, is_idle)) abandoned.insert(abandoned.end(), owned.begin(), owned.end());
  }
  return abandoned;
}

}  // namespace tensorkeep
