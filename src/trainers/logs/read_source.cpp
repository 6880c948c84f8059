#include "trainers/logs/read_source.h"

#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

constexpr int kReadsOfChangingStore = 8;

void read_tracker(FileSystem& fs, const LogSource& source, const Listing& listing, LogDigest& log) {
  const std::vector<TrackedRun> runs = tracked_runs(fs, source.path).value_or(std::vector<TrackedRun>());
  if (runs.empty()) return;
  const TrackedRun run = choose_tracked_run(runs, {source.path, source.origin, listing.folder, log.chosen_training});
  if (runs.size() > 1) {
    log.chosen_training.reset();
    log.notes.push_back(text("{}: took the run {}", source.path, quote(run.name.empty() ? run.id : run.name)));
  }
  run.read_scores(log);
}

}  // namespace

std::vector<LogSource> sources_at(FileSystem& fs, const std::string& path, const Listing& listing) {
  const LogSource tracker{.form = LogSource::Form::kTracker, .path = path, .origin = StoreOrigin::kNamed};
  try {
    if (tracked_runs(fs, path)) return {tracker};
  } catch (const StoreChangedError&) {
    return {tracker};
  }
  if (fs.is_directory(path)) return logs_in_named_folder(fs, path, listing);
  return {{.path = path, .files = {path}}};
}

std::unique_ptr<LogDigest> digest_of(FileSystem& fs, const LogSource& source, const Listing& listing,
                                     const RunOptions& options, std::size_t rows_to_keep) {
  for (int reads = 1;; ++reads) {
    auto log = std::make_unique<LogDigest>(source.path, listing, options);
    log->is_of_validation = source.is_of_validation;
    if (rows_to_keep > 0) log->all_rows.emplace(rows_to_keep);
    try {
      if (source.form == LogSource::Form::kTracker) read_tracker(fs, source, listing, *log);
    } catch (const StoreChangedError&) {
      if (reads == kReadsOfChangingStore) throw;
      continue;
    }
    for (const std::string& file : source.files) {
      if (source.form == LogSource::Form::kEvents) {
        read_events(fs, file, split_of_event_file(file), *log);
      } else {
        read_log_file(fs, file, *log);
      }
    }
    log->finish();
    return log;
  }
}

}  // namespace tensorkeep
