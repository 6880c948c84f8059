#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/runs/listing.h"

namespace tensorkeep {

/// What "best" means. Either part may be left for the run to tell.
struct Criterion {
  std::string metric;
  std::optional<Mode> mode;
};

/// A criterion with nothing left open.
struct Ranking {
  std::string metric;
  Mode mode = Mode::kMin;

  /// Nothing if the entry has no such score, or it is NaN.
  std::optional<double> score(const Entry& entry) const;
  bool better(double a, double b) const { return mode == Mode::kMin ? a < b : a > b; }
  /// Indices of the scored entries, best first. Ties go to the later one.
  std::vector<std::size_t> order(const std::vector<Entry>& entries) const;
};

/// Low for losses and error rates, high for accuracies and the like. Nothing if the name does not tell.
std::optional<Mode> mode_from_name(std::string_view metric);

/// The names of all scores, but for those that say nothing of quality, such as the learning rate.
std::vector<std::string> quality_metrics(const Listing& listing);

/// Throws NotFoundError if the run has no scores, and Error, asking for it, if the metric or its direction is unclear.
Ranking resolve(const Listing& listing, const Criterion& criterion);

/// The complete checkpoints that come last, oldest first. Notes each incomplete one that it passes over.
std::vector<Entry> choose_last(Listing& listing, std::size_t count, const Context& context);

struct Best {
  Ranking ranking;
  std::vector<Entry> entries;  ///< Best first.
};

/// At most `count` complete checkpoints. Notes better ones that are gone or incomplete.
Best choose_best(Listing& listing, std::size_t count, const Criterion& criterion, const Context& context);

}  // namespace tensorkeep
