#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/runs/choose.h"

namespace tensorkeep {

/// Which checkpoints a run keeps: those that any rule wants. With no rule, all of them.
struct Retention {
  /// At least 1.
  std::optional<std::int64_t> keep_last;
  /// 1 if there are scores, unless it is set to 0.
  std::optional<std::int64_t> keep_best;
  /// Steps that are multiples of this.
  std::optional<std::int64_t> keep_every;
  /// The first, and then each that is at least this much later than the one before.
  std::optional<double> keep_every_hours;
  Criterion criterion;
  /// Only so many of the newest that are kept keep their training state, and the others their model. At least 1.
  std::optional<std::int64_t> keep_resumable;

  /// Whether any rule lets whole checkpoints go.
  bool prunes() const { return keep_last || keep_best || keep_every || keep_every_hours; }
  /// Throws Error for a count that makes no sense.
  void validate() const;

  /// The rules that are set, by the names of their members.
  Metrics rules() const;
  /// The reverse. Names that it does not know, and numbers that make no sense, are left out.
  static Retention from_rules(const Metrics& rules);
};

struct RetentionPlan {
  /// For each entry, why it stays: "last", "best", "pinned" and so on. Null if it may go, or is gone. May point into
  /// the listing.
  std::vector<const char*> reasons;
  /// The indices of those that each rule keeps, whatever other reason they have.
  std::vector<std::size_t> last;
  std::vector<std::size_t> best;
  std::vector<std::size_t> every_steps;
  std::vector<std::size_t> every_hours;
  /// The indices of those that are kept, but need not keep their training state.
  std::vector<std::size_t> to_shed;
  /// How many stay only because their score has yet to come.
  std::size_t awaiting_score = 0;
};

/// A pure function of the listing and the rules. Where it is unclear what is best, it keeps whatever might be.
RetentionPlan plan_retention(const Listing& listing, const Retention& rules);

}  // namespace tensorkeep
