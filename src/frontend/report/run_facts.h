#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frontend/report/average_choice.h"
#include "frontend/report/divergence.h"
#include "frontend/report/movement.h"
#include "runs/curves.h"
#include "saves/examine.h"
#include "store/memory_log.h"
#include "tensorkeep/tasks/report/report.h"

// All that the page says about one run, gathered before any of it is written.

namespace tensorkeep {

/// How a save is shown.
enum class Standing : std::uint8_t {
  kBest,
  kKept,
  kPruned,
  kDamaged,
  kDiverged,      ///< Whole, but its weights hold NaN.
  kBeingWritten,  ///< Not whole yet, and changed a moment ago.
  kOther,         ///< Its state says what it is, and it gets no mark.
};

struct SaveFacts {
  Standing standing = Standing::kOther;
  std::uint64_t bytes = 0;
  /// Of those, what only a resume needs, as far as it lies in files of its own.
  std::uint64_t state_bytes = 0;
};

struct RunFacts {
  /// As the user typed it.
  std::string path;
  /// What the page calls it.
  std::string name;
  Listing listing;
  /// For each entry.
  std::vector<SaveFacts> saves;
  /// Saves whose tensors a live page has yet to read.
  std::size_t unread = 0;
  /// What all saves take, where a file that several share counts once.
  std::uint64_t bytes = 0;

  std::optional<Ranking> ranking;
  std::optional<std::size_t> best;
  /// Why none is best; or what was passed over on the way to the best.
  std::vector<std::string> about_best;
  AverageChoice average;

  /// Empty if there are none.
  Retention rules;
  bool rules_are_the_writers = false;

  RunCurves curves;
  /// For each curve.
  std::vector<std::optional<Divergence>> divergences;
  std::vector<MemorySample> memory;
  Movement movement;

  /// The newest complete entry. Null if there is none.
  const Entry* latest() const { return newest_complete(listing); }
  std::size_t count(Standing standing) const;
  /// Those that are whole: the best, the kept and the diverged.
  std::size_t count_whole() const;
};

/// Looks at one run again and again, and remembers what it has read.
class RunReader {
 public:
  struct Effort {
    bool reads_tensors = true;
    /// No further save is begun after this time, in Unix seconds.
    double deadline = 0;
    std::size_t most_points = 0;
  };

  RunReader(std::string path, ReportOptions options, Context context);

  RunFacts look(const Effort& effort);

 private:
  /// What is known of a save for as long as its files stay as they are.
  struct Known {
    std::uint64_t bytes = 0;
    double modified = 0;
    std::optional<std::uint64_t> state_bytes;
    std::optional<Examination> examination;
  };

  void find_rules(RunFacts& facts) const;
  void look_at_files(RunFacts& facts);
  void look_at_headers(const Listing& listing, Entry& entry, Known& known);
  void read_tensors(RunFacts& facts, double deadline);
  void find_best(RunFacts& facts) const;
  Standing standing_of(const RunFacts& facts, std::size_t index) const;

  std::string path_;
  ReportOptions options_;
  Context context_;
  /// By the names of the entries.
  std::map<std::string, Known> known_;
  MovementReader movement_;
};

}  // namespace tensorkeep
