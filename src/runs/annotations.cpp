#include "runs/annotations.h"

#include <cerrno>
#include <condition_variable>
#include <mutex>

#include "formats/locate.h"
#include "io/crc.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kNotesFolder = ".tensorkeep";

std::pair<std::uint64_t, std::string> largest_file_in(FileSystem& fs, const std::string& path, int depth = 2) {
  const FileInfo found = fs.stat(path).value_or(FileInfo());
  if (!found.is_directory) return {found.size, path};
  std::pair<std::uint64_t, std::string> largest;
  for (const std::string& name : depth == 0 ? std::vector<std::string>() : fs.list(path)) {
    if (!is_training_state(name) || name.starts_with("model"))
      largest = std::max(largest, largest_file_in(fs, join_path(path, name), depth - 1));
  }
  return largest;
}

/// Tells a checkpoint from a later one of the same name, and survives a copy, as a file's time would not.
std::uint32_t fingerprint(FileSystem& fs, const Entry& entry) {
  constexpr std::uint64_t kSamples = 16;
  constexpr std::uint64_t kSampleBytes = 4096;
  std::string path = find_checkpoint(fs, entry.path).value_or("");
  // An index of shards is the same in every training of one model.
  if (path.empty() || path.ends_with(".index.json") || path.ends_with("/.metadata"))
    path = largest_file_in(fs, entry.path).second;
  if (!fs.is_file(path)) return 0;
  const SourcePtr file = fs.open(path);
  const std::uint64_t size = std::min(kSampleBytes, file->size());
  auto sum = static_cast<std::uint32_t>(file->size());
  for (std::uint64_t i = 0; i <= kSamples; ++i)
    sum = crc(Crc::kCastagnoli, bytes_of(read_range(*file, (file->size() - size) * i / kSamples, size)), sum);
  return sum;
}

}  // namespace

Annotations::Annotations(FileSystem& fs, const std::string& folder)
    : fs_(fs), own_(is_own_run(fs, folder)), ledger_(fs, folder, own_ ? kJournalFolder : kNotesFolder) {}

Annotations::Annotations(FileSystem& fs, const Entry& entry) : Annotations(fs, folder_of(entry.path)) {}

std::string Annotations::key_of(const Entry& entry) const {
  return own_ ? entry.name : text("{}/{:08x}", entry.name, fingerprint(fs_, entry));
}

void apply_annotations(FileSystem& fs, Listing& listing) {
  if (!fs.exists(join_path(listing.folder, kNotesFolder))) return;
  Annotations annotations(fs, listing.folder);
  for (Entry& entry : listing.entries) {
    if (annotations.ledger().mentions(entry.name + "/"))
      annotations.ledger().annotate(entry, annotations.key_of(entry));
  }
}

bool is_read_only(const IoError& error) {
  return error.code() == EACCES || error.code() == EPERM || error.code() == EROFS;
}

Lease::Lease(std::shared_ptr<FileSystem> fs, const Entry& entry, double seconds)
    : fs_(std::move(fs)), annotations_(*fs_, entry), key_(annotations_.key_of(entry)), holder_(random_token()) {
  try {
    present_ = annotations_.ledger().pin(key_, holder_, now() + seconds);
  } catch (const IoError& error) {
    if (is_read_only(error)) return;
    throw;
  }
  if (present_)
    renewer_ = std::jthread([this, seconds](const std::stop_token& stop) { renew_until_released(stop, seconds); });
}

Lease::~Lease() = default;

void Lease::renew_until_released(const std::stop_token& stop, double seconds) {
  std::mutex mutex;
  std::condition_variable_any woken;
  std::unique_lock lock(mutex);
  for (bool released = false; !released;) {
    released =
        woken.wait_for(lock, stop, std::chrono::duration<double>(seconds / 3), [&] { return stop.stop_requested(); });
    try {
      released ? annotations_.ledger().unpin(key_, holder_)
               : static_cast<void>(annotations_.ledger().pin(key_, holder_, now() + seconds));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): renewing is tried again, and a lease runs out by itself.
    }
  }
}

}  // namespace tensorkeep
