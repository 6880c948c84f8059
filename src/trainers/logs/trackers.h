#pragma once

#include <functional>

#include "tensorkeep/core/error.h"
#include "tensorkeep/io/file_system.h"
#include "trainers/logs/row.h"

// A tracker's store holds many runs. At most one of them wrote the saves.

namespace tensorkeep {

struct TrackedRun {
  std::string id;
  /// For people. It may be empty.
  std::string name;
  /// Unix seconds.
  double started = 0;
  /// Those that may name a folder, such as {"output_dir", "runs/a"}.
  std::vector<std::pair<std::string, std::string>> settings;
  std::function<void(LogSink&)> read_scores;
};

/// Whether a setting of this name may say where a run saved.
bool may_name_folder(std::string_view setting);

/// A store was written to while it was read. Reading it again may work.
class StoreChangedError : public Error {
 public:
  using Error::Error;
};

/// The runs that have scores and are not deleted. Nothing if `path` is not a tracker's store, or a part of one.
std::optional<std::vector<TrackedRun>> tracked_runs(FileSystem& fs, const std::string& path);

/// Of a run's folder, an experiment's, or all of "mlruns".
std::optional<std::vector<TrackedRun>> mlflow_runs_in_folder(FileSystem& fs, const std::string& folder);
bool is_mlflow_run_folder(FileSystem& fs, const std::string& folder);
std::vector<TrackedRun> mlflow_runs_in_database(FileSystem& fs, const std::string& path);
/// Of a "run-ID.wandb" file, its folder, or all of "wandb".
std::optional<std::vector<TrackedRun>> wandb_runs(FileSystem& fs, const std::string& path);

/// How a store came to be looked at, which says how much must tie a run in it to the saves.
enum class StoreOrigin : std::uint8_t {
  kNamed,   ///< By the user. Its only run is the one.
  kFound,   ///< In the run. Its only run is the one, unless that says it saved elsewhere.
  kShared,  ///< Beside this run and others. Only a record ties a run to the saves.
};

struct RunChoice {
  std::string store;
  StoreOrigin origin = StoreOrigin::kFound;
  std::string saves_folder;
  /// The user's choice, from 1 in the order in which the runs started.
  std::optional<int> training;
};

/// `runs` is not empty. Throws Error where it would have to guess.
TrackedRun choose_tracked_run(std::vector<TrackedRun> runs, const RunChoice& choice);

}  // namespace tensorkeep
