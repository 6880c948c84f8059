#pragma once

#include <string>
#include <vector>

#include "tensorkeep/facts/listing.h"
#include "trainers/logs/trackers.h"

// Which files in and around a run are its logs. Nothing is parsed here.

namespace tensorkeep {

struct LogSource {
  enum class Form : std::uint8_t {
    kFiles,    ///< Tables or JSON, one after another.
    kEvents,   ///< Event files, in any number of folders.
    kTracker,  ///< A tracker's store, at `path`.
    kConsole,  ///< Free text, or tables of unusual names. It is a last resort, as it may say anything.
  };

  Form form = Form::kFiles;
  /// What messages call it.
  std::string path;
  std::vector<std::string> files;
  /// Its name leaves no doubt that it is a log, so it is a problem if it gives no scores.
  bool is_surely_a_log = false;
  bool is_of_validation = false;
  StoreOrigin origin = StoreOrigin::kFound;
};

/// The logs of a run, from the nearest to its saves on. Folders that may not be read are passed over.
std::vector<LogSource> find_logs(FileSystem& fs, const std::string& given_folder, const Listing& listing);

/// The logs in a folder that the user names.
std::vector<LogSource> logs_in_named_folder(FileSystem& fs, const std::string& folder, const Listing& listing);

/// "eval" for an event file in a folder of that name. Empty for most.
std::string split_of_event_file(const std::string& path);

}  // namespace tensorkeep
