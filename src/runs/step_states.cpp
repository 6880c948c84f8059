#include "runs/step_states.h"

#include <cerrno>
#include <set>

#include "formats/manifest.h"

namespace tensorkeep {

const StepStates::StepState& StepStates::state_of(const Entry& entry) {
  if (const auto known = states_.find(entry.name); known != states_.end()) return known->second;
  StepState state;
  try {
    const StepSummary summary = read_step_summary(fs_, entry.path);
    state.has_optimizer = summary.has_optimizer;
    // A step that was moved to an archive and linked back is not ours to change.
    if (!fs_.stat(entry.path).value_or(FileInfo()).is_link) state.files = summary.state_files();
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): what cannot be read is left as it is.
  }
  return states_[entry.name] = std::move(state);
}

void StepStates::keep_last_optimizer(const Listing& listing, RetentionPlan& plan) {
  const auto goes = [&](std::size_t i) { return !plan.reasons[i] && listing.entries[i].state == State::kComplete; };
  std::size_t oldest_to_go = 0;
  while (oldest_to_go < plan.reasons.size() && !goes(oldest_to_go)) ++oldest_to_go;
  for (std::size_t i = listing.entries.size(); i-- > oldest_to_go;) {
    const Entry& entry = listing.entries[i];
    if (entry.state != State::kComplete || !entry.resumable || !entry.finite || !state_of(entry).has_optimizer)
      continue;
    if (goes(i)) plan.reasons[i] = "last with an optimizer";
    return;
  }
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
    const StepState& state = state_of(entry);
    if (may_shed.contains(i) && !state.files.empty() && (!state.has_optimizer || later_optimizers >= wanted)) {
      chosen[i] = state.files;
    } else if (state.has_optimizer && entry.finite) {
      ++later_optimizers;
    }
  }
  return chosen;
}

}  // namespace tensorkeep
