// The methods of Run that restore.

#include <cerrno>

#include "formats/manifest.h"
#include "formats/plain_data.h"
#include "io/paths.h"
#include "runs/list.h"
#include "runs/step_states.h"
#include "store/rank_view.h"
#include "store/recovery.h"
#include "tasks/open_save.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/statistics.h"
#include "tensorkeep/tasks/average.h"
#include "tensorkeep/tasks/run.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

Value require_unanimity(const std::vector<Value>& views) {
  for (std::size_t rank = 0; rank < views.size(); ++rank) {
    if (views[rank] != views[0])
      fail(
          "rank {} finds the checkpoint {}, but rank 0 finds {}\n  hint: all ranks need the same folder, on storage "
          "that they share",
          rank, views[rank].str_or("none"), views[0].str_or("none"));
  }
  return views[0];
}

/// A step that has shed its state may be passed over for an older one that has not. Otherwise `error` is thrown.
void require_reason_to_pass_over(const Entry& entry, const Listing& listing, const MismatchError& error,
                                 FileSystem& fs) {
  constexpr std::ptrdiff_t kMostLookedAt = 8;
  const auto older = std::span(listing.entries.data(), &entry);
  const auto can_resume = [](const Entry& other) { return other.usable() && other.resumable && other.finite; };
  if (!entry.resumable && std::ranges::any_of(older, can_resume)) return;
  StepStates states(fs);
  std::ptrdiff_t looked_at = 0;
  for (auto other = older.rbegin(); other != older.rend() && looked_at < kMostLookedAt; ++other) {
    if (other->is_only_recorded() || states.has_optimizer(entry)) continue;
    ++looked_at;
    if (states.has_optimizer(*other))
      fail<MismatchError>("{}\n  hint: the newest step has no optimizer; the last that has one is {}", error.what(),
                          other->path);
  }
  throw MismatchError(error.what());
}

Checkpoint mean_for_live_model(const std::vector<std::string>& paths, const Context& context) {
  constexpr double kNoticeable = 1e-4;
  Average average = averaged(paths, {.keeps_ranks = true}, context.without_notes());
  if (average.error > kNoticeable) {
    context.note(text(
        "at its own rank, the LoRA is {:.3g}% off the mean update\n  hint: `average` and `merge` give that exactly",
        100 * average.error));
  }
  return std::move(average.checkpoint);
}

}  // namespace

Checkpoint Run::open_for_this_rank(const Entry& entry) {
  FileSystem& fs = *context_.fs;
  const auto own_view = [&](Checkpoint step) {
    return as_seen_by(std::move(step), team_.rank(), team_.size(), context_);
  };
  if (!parse_attempt(entry.name)) return own_view(open_save(survey(fs, entry), {}, Purpose::kLook, context_));
  try {
    if (team_.size() == 1) return own_view(read_file(fs, join_path(entry.path, kManifestName)));
    Checkpoint step = own_view(open_step_lazily(fs, entry.path));
    read_large_values(step);
    return step;
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
    damaged("{}: its manifest, or a file that it lists, is missing", entry.path);
  }
}

std::optional<Entry> Run::resume(const std::function<void(const Checkpoint&)>& load, double wait) {
  if (wait > 0) latest({.wait = wait, .pin = 0});
  for (int tries = 0; tries < kMostTriesOnLiveRun; ++tries) {
    Listing listing;
    team_.agree(
        [&] {
          listing = list(Detail::kCheckpoints);
          return Value(listing.entries.empty() ? "none" : listing.entries.back().name);
        },
        require_unanimity, context_);
    bool was_overtaken = false;
    std::optional<Entry> found = resume_from(listing, load, was_overtaken);
    if (!was_overtaken) return found;
  }
  fail<NotFoundError>("{}: its checkpoints are pruned faster than one can be read\n  hint: pin one", folder_);
}

/// `was_overtaken` is set if a live trainer pruned the step that was being read, so that there is a newer one.
std::optional<Entry> Run::resume_from(Listing& listing, const std::function<void(const Checkpoint&)>& load,
                                      bool& was_overtaken) {
  std::vector<std::string> failures;
  const auto try_alone = [&](Entry& entry, bool even_if_diverged) {
    if (!check(*context_.fs, entry)) throw DamagedError(entry.problem);
    const Checkpoint checkpoint = open_for_this_rank(entry);
    if (!listing.training.is_ours) entry.finite = !has_nan_weights(checkpoint, context_);
    if (!entry.finite && !even_if_diverged) {
      context_.note(text("passed over step {}: its weights hold NaN or infinity", entry.step));
      return false;
    }
    load(checkpoint);
    if (checkpoint.state_was_removed) context_.note(text("step {} has kept only its model", entry.step));
    return true;
  };
  const auto is_overtaken = [&](const Entry& entry) {
    was_overtaken = team_.size() == 1 && entry.usable() && was_pruned_meanwhile(*context_.fs, entry);
    return was_overtaken;
  };
  const auto attempt = [&](Entry& entry, bool even_if_diverged) {
    try {
      const auto contribute = [&] { return try_alone(entry, even_if_diverged) ? Value(entry.name) : Value(); };
      return team_.agree(contribute, require_unanimity, context_).truthy();
    } catch (const IoError& error) {
      if ((error.code() != ENOENT && error.code() != ESTALE) || !is_overtaken(entry)) throw;
    } catch (const MismatchError& error) {
      if (!listing.training.is_ours) throw;
      require_reason_to_pass_over(entry, listing, error, *context_.fs);
      context_.note(text("passed over step {}, which has kept only its model", entry.step));
    } catch (const DamagedError& error) {
      if (is_overtaken(entry)) return false;
      if (listing.training.is_ours && team_.rank() == 0) tensorkeep::report_damage(*context_.fs, entry.path);
      entry.state = State::kIncomplete;
      failures.push_back(first_line_of(error.what()));
      context_.note(text("passed over step {}, which is damaged: {}", entry.step, failures.back()));
    }
    return false;
  };
  // A model may hold infinity on purpose, so when no checkpoint is finite, the newest is taken after all.
  for (const bool even_if_diverged : {false, true}) {
    for (auto entry = listing.entries.rbegin(); entry != listing.entries.rend(); ++entry) {
      const bool worth_trying = entry->usable() || (entry->state == State::kIncomplete && !even_if_diverged);
      if (worth_trying && attempt(*entry, even_if_diverged)) return *entry;
      if (was_overtaken) return std::nullopt;
    }
  }
  if (!failures.empty())
    damaged("{}: every checkpoint is damaged, and training must not start afresh unawares\n  {}{}", folder_,
            join(failures, "\n  "),
            listing.training.is_ours ? "\n  hint: `tensorkeep repair` shows whether a pruned step is still there" : "");
  if (!listing.entries.empty() || !listing.losses.empty()) {
    damaged(
        "{}: the run had checkpoints, but none can be resumed from\n  hint: `tensorkeep history` says what became "
        "of them; to start afresh, choose another folder",
        folder_);
  }
  return std::nullopt;
}

std::optional<std::int64_t> Run::restore(const std::vector<Destination>& destinations) {
  const auto entry =
      resume([&](const Checkpoint& checkpoint) { tensorkeep::restore(checkpoint, destinations, {}, context_); });
  return entry ? std::optional(entry->step) : std::nullopt;
}

Checkpoint Run::open_step(std::int64_t step) {
  const Entry entry = find_step(step, Prefer::kWhatOpens);
  if (entry.state == State::kRemoved) fail<NotFoundError>("{}: step {} has been pruned", folder_, step);
  if (entry.state == State::kMissing) fail<NotFoundError>("{}: the folder of step {} is missing", folder_, step);
  if (entry.state == State::kAbandoned)
    context_.note(text("step {} is one that the run had abandoned: {}", step, entry.name));
  try {
    Checkpoint checkpoint = open_for_this_rank(entry);
    checkpoint.step = step;
    return checkpoint;
  } catch (const Error&) {
    if (!was_pruned_meanwhile(*context_.fs, entry)) throw;
    fail<NotFoundError>("{}: step {} has been pruned", folder_, step);
  }
}

void Run::report_damage(std::string_view message) {
  for (const Entry& entry : list(Detail::kCheckpoints, false).entries) {
    if (names_entry(message, entry)) tensorkeep::report_damage(*context_.fs, entry.path);
  }
}

Checkpoint Run::open_best(std::size_t count) {
  for (int tries = 1;; ++tries) {
    std::vector<Entry> entries = best(count).entries;
    if (entries.size() < std::max<std::size_t>(count, 1))
      fail<NotFoundError>("{}: there are {} scored checkpoints, not {}", folder_, entries.size(), count);
    const std::int64_t best_step = entries[0].step;
    std::ranges::sort(entries, {}, &Entry::step);
    std::vector<std::string> paths(count);
    std::ranges::transform(entries, paths.begin(), &Entry::path);
    try {
      Checkpoint checkpoint =
          count == 1 ? open_for_this_rank(entries[0])
                     : as_seen_by(mean_for_live_model(paths, context_), team_.rank(), team_.size(), context_);
      checkpoint.step = best_step;
      return checkpoint;
    } catch (const Error&) {
      if (tries == kMostTriesOnLiveRun ||
          std::ranges::none_of(entries, [&](const Entry& entry) { return was_pruned_meanwhile(*context_.fs, entry); }))
        throw;
    }
  }
}

}  // namespace tensorkeep
