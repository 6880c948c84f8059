#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/runs/choose.h"
#include "tensorkeep/runs/prune.h"
#include "tensorkeep/runs/repair.h"
#include "tensorkeep/runs/watcher.h"
#include "tensorkeep/store/saver.h"
#include "tensorkeep/store/team.h"
#include "tensorkeep/tasks/evaluator.h"
#include "tensorkeep/tasks/restore.h"

namespace tensorkeep {

class RunWriter;
enum class Detail : std::uint8_t;

struct RunSettings {
  /// Applied after each save. Its criterion is also what best() goes by.
  Retention retention;
  RunOptions reading;
  /// For the copy that a save works from. See Saver.
  std::optional<std::uint64_t> memory_limit;
};

/// Files that a model needs beside its weights, such as a configuration and a tokenizer: their paths within a step, and
/// their content.
using SideFiles = std::map<std::string, std::string>;

/// One file, under `name` or else its own. Or what a folder holds besides weights, training state and hidden files,
/// below `name` if that is given.
SideFiles read_side_files(const std::string& path, const std::string& name = "", const Context& context = {});

struct LatestOptions {
  /// What `wait` is for a user who asks to wait, and does not say how long.
  static constexpr double kDefaultWait = 2 * 3600;

  /// Only checkpoints at least this many seconds old count...
  double older_than = 0;
  /// ...unless there is none, and this is set.
  bool or_newest = false;
  /// Seconds to wait for one, by the clock.
  double wait = 0;
  /// Seconds to keep the result from being pruned. After waiting, our own runs pin it for ten minutes unless told.
  std::optional<double> pin;
};

/// A run directory: ours, which this also writes, or any other trainer's. Use from one thread at a time.
/// Opening one changes nothing; the first save takes it over from any earlier writer.
class Run {
 public:
  explicit Run(std::string folder, RunSettings settings = {}, Context context = {});
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  /// Finishes a save that is in flight.
  ~Run();

  const std::string& folder() const { return folder_; }

  /// From now on, all of `ranks` call save(), resume(), restore() and any() together.
  void join_ranks(const Ranks& ranks);
  /// For each flag, whether any rank has set it.
  std::vector<bool> any(const std::vector<bool>& flags);
  /// Takes the place of a save() that this rank cannot make, so that the others fail at once.
  void abandon_save(const std::string& reason);

  /// Returns once the state is copied. A failure is thrown by the next save(), wait() or close().
  void save(std::int64_t step, const Checkpoint& state, const Metrics& metrics = {}, SideFiles files = {});
  /// Returns once the last save is durable.
  void wait() { saver_.wait(); }
  void close() { saver_.close(); }

  /// Calls `load` with the newest sound checkpoint, and returns its entry; nothing in a new run. If `load` throws
  /// DamagedError, the one before is tried, with a note, and if all are damaged, that is thrown. Other errors pass.
  std::optional<Entry> resume(const std::function<void(const Checkpoint&)>& load, double wait = 0);
  /// resume(), into the memory of `destinations`. Returns the step.
  std::optional<std::int64_t> restore(const std::vector<Destination>& destinations);
  /// A step other than the newest, which may be an abandoned one, or the mean of the `count` best, as this rank is to
  /// restore it. Both throw NotFoundError.
  Checkpoint open_step(std::int64_t step);
  Checkpoint open_best(std::size_t count = 1);
  /// Call it with the message if reading one of those throws DamagedError. The step is then no longer the best, and no
  /// later one reuses its damaged file.
  void report_damage(std::string_view message);

  std::optional<Entry> latest(const LatestOptions& options = {});
  /// At most `count`, best first. `criterion` overrides the run's own.
  Best best(std::size_t count = 1, const Criterion& criterion = {});
  /// Every entry, checked, with its scores.
  Listing history();

  void score(std::int64_t step, const Metrics& metrics);
  void score(const Entry& entry, const Metrics& metrics);
  /// Records what `evaluator` makes of an entry. If that fails, it notes why, gives nothing, and in our own runs pins
  /// the step for a day, so that it can still be scored.
  std::optional<Metrics> evaluate(const Entry& entry, const Evaluator& evaluator);
  /// For good, unless `seconds` says how long.
  void pin(std::int64_t step, std::optional<double> seconds = std::nullopt);
  void unpin(std::int64_t step);
  /// Ends the pins that steps got when records of the journal were lost. Returns how many there were.
  std::size_t unpin_recovered();
  std::vector<Verdict> prune(const Retention& rules, bool apply);
  Repair repair(bool apply);

  std::unique_ptr<Watcher> watch(Backlog backlog = Backlog::kUnevaluated,
                                 double lease_seconds = WatchOptions().lease_seconds, const std::string& metric = "");

  const RunSettings& settings() const { return settings_; }

 private:
  Listing list(Detail detail, bool with_notes = true);
  enum class Prefer : std::uint8_t { kCurrentLine, kWhatOpens };
  Entry find_step(std::int64_t step, Prefer prefer);
  Checkpoint open_for_this_rank(const Entry& entry);
  std::optional<Entry> resume_from(Listing& listing, const std::function<void(const Checkpoint&)>& load,
                                   bool& was_overtaken);
  bool pin_entry(const Entry& entry, const std::string& holder, double until);

  std::string folder_;
  RunSettings settings_;
  Context context_;
  /// Shared with the saver's thread.
  std::shared_ptr<RunWriter> writer_;
  std::shared_ptr<Team> saving_team_;
  /// For the caller's thread.
  Team team_;
  Saver saver_;
};

}  // namespace tensorkeep
