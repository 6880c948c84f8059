#include "runs/annotations.h"

#include <cerrno>
#include <condition_variable>
#include <mutex>

#include "io/paths.h"
#include "store/recovery.h"
#include "tensorkeep/core/text.h"
#include "trainers/trainers.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kNotesFolder = ".tensorkeep";

/// A save's name may have a slash in it.
std::string run_folder_of(const Entry& entry) {
  std::string folder = folder_of(entry.path);
  for (auto slashes = std::ranges::count(entry.name, '/'); slashes > 0; --slashes) folder = folder_of(folder);
  return folder;
}

/// What the key of another trainer's save starts with.
std::string key_prefix_of(const Entry& entry) { return text("{}/", split(entry.name, '/')[0]); }

}  // namespace

Annotations::Annotations(FileSystem& fs, const std::string& folder)
    : fs_(fs), own_(is_own_run(fs, folder)), ledger_(fs, folder, own_ ? kJournalFolder : kNotesFolder) {}

Annotations::Annotations(FileSystem& fs, const Entry& entry) : Annotations(fs, run_folder_of(entry)) {}

std::string Annotations::key_of(const Entry& entry) const {
  return own_ ? entry.name : text("{}{:08x}", key_prefix_of(entry), fingerprint_of(fs_, entry.path));
}

Ledger& Annotations::ledger_to_append_to() {
  if (own_ && may_hide_losses_) record_losses(fs_, ledger_);
  may_hide_losses_ = false;
  return ledger_;
}

void apply_annotations(FileSystem& fs, Listing& listing) {
  if (!fs.exists(join_path(listing.folder, kNotesFolder))) return;
  Annotations annotations(fs, listing.folder);
  for (Entry& entry : listing.entries) {
    if (annotations.ledger().mentions(key_prefix_of(entry)))
      annotations.ledger().annotate(entry, annotations.key_of(entry));
  }
}

bool is_read_only(const IoError& error) {
  return error.code() == EACCES || error.code() == EPERM || error.code() == EROFS;
}

Lease::Lease(std::shared_ptr<FileSystem> fs, const Entry& entry, double seconds)
    : fs_(std::move(fs)), annotations_(*fs_, entry), key_(annotations_.key_of(entry)), holder_(random_token()) {
  try {
    present_ = annotations_.ledger_to_append_to().pin(key_, holder_, now() + seconds);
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
      released ? annotations_.ledger_to_append_to().unpin(key_, holder_)
               : static_cast<void>(annotations_.ledger_to_append_to().pin(key_, holder_, now() + seconds));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): renewing is tried again, and a lease runs out by itself.
    }
  }
}

}  // namespace tensorkeep
