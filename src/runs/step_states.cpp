#include "runs/step_states.h"

#include <set>

#include "tensorkeep/core/error.h"

namespace tensorkeep {

StepStates::StepState StepStates::state_in(const StepSummary& summary) {
  constexpr std::uint64_t kWorthShedding = 64 << 10;
  StepState state{summary.state_files(), summary.has_optimizer};
  std::uint64_t bytes = 0;
  for (const std::string& name : state.files) bytes += summary.files.at(name).size;
  // Without its random generators alone, a step would lose its exact resume and free no room.
  if (!state.has_optimizer && bytes < kWorthShedding) state.files.clear();
  return state;
}

StepStates::StepState StepStates::state_of(const Entry& entry) {
  if (const auto known = states_.find(entry.name); known != states_.end()) return known->second;
  try {
    const StepSummary summary = read_step_summary(fs_, entry.path);
    StepState state = state_in(summary);
    if (summary.version == 1)
      state.has_optimizer =
          std::ranges::count(open_step_lazily(fs_, entry.path).tensors, Role::kOptimizer, &Tensor::role) > 0;
    return states_[entry.name] = state;
  } catch (const Error&) {
    // One step that cannot be read must not stop the pruning of the others.
    return {};
  }
}

std::optional<std::size_t> StepStates::keep_last_optimizer(const Listing& listing, RetentionPlan& plan) {
  // The last save may have the number of the one with the optimizer, and so have abandoned it.
  const auto counts = [&](std::size_t i) {
    return listing.entries[i].state == State::kComplete || listing.entries[i].state == State::kAbandoned;
  };
  std::size_t oldest_to_go = 0;
  while (oldest_to_go < plan.reasons.size() && (plan.reasons[oldest_to_go] || !counts(oldest_to_go))) ++oldest_to_go;
  for (std::size_t i = listing.entries.size(); i-- > oldest_to_go;) {
    if (!counts(i) || !listing.entries[i].finite || !has_optimizer(listing.entries[i])) continue;
    if (!plan.reasons[i]) plan.reasons[i] = "last with an optimizer";
    return i;
  }
  return std::nullopt;
}

std::map<std::size_t, std::vector<std::string>> StepStates::choose_to_shed(const Listing& listing,
                                                                           const RetentionPlan& plan,
                                                                           std::int64_t wanted) {
  std::map<std::size_t, std::vector<std::string>> chosen;
  if (plan.to_shed.empty()) return chosen;
  const std::set<std::size_t> may_shed(plan.to_shed.begin(), plan.to_shed.end());
  std::int64_t later_optimizers = 0;
  for (std::size_t i = listing.entries.size(); i-- > *may_shed.begin();) {
    const Entry& entry = listing.entries[i];
    if (!plan.reasons[i] || entry.state != State::kComplete || !entry.resumable) continue;
    const StepState state = state_of(entry);
    if (may_shed.contains(i) && !state.files.empty() && (!state.has_optimizer || later_optimizers >= wanted)) {
      // A step that was moved to an archive and linked back is not ours to change.
      if (!fs_.is_link(entry.path)) chosen[i] = state.files;
    } else if (state.has_optimizer && entry.finite) {
      ++later_optimizers;
    }
  }
  return chosen;
}

}  // namespace tensorkeep
