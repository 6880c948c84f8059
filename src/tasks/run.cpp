#include "tensorkeep/tasks/run.h"

#include <cmath>

#include "containers/tree_json.h"
#include "conventions/roles.h"
#include "io/output.h"
#include "io/paths.h"
#include "runs/annotations.h"
#include "runs/list.h"
#include "runs/run_writer.h"
#include "store/shares.h"
#include "tasks/open_save.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/statistics.h"
#include "tensorkeep/tasks/average.h"
#include "tensorkeep/tasks/open.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

constexpr double kDefaultPinSeconds = 600;
constexpr double kDaySeconds = 24 * 3600;
/// The holder of pins that a user sets, as against a reader's lease.
const char* const kUser = "user";

void check_names(const Metrics& metrics) {
  if (metrics.contains("")) fail("a metric needs a name");
}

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

bool has_nan(const Checkpoint& checkpoint, const Observer& observer) {
  const auto scans = scan(checkpoint, {}, observer);
  for (std::size_t i = 0; i < scans.size(); ++i) {
    if (checkpoint.tensors[i].role == Role::kModel && scans[i].statistics.nan > 0) return true;
  }
  return false;
}

}  // namespace

Run::Run(std::string folder, RunSettings settings, Context context)
    : folder_(std::move(folder)),
      settings_(std::move(settings)),
      context_(std::move(context)),
      writer_(std::make_shared<RunWriter>(context_.fs, folder_, settings_.retention)),
      team_({}, context_.fs, ""),
      saver_(context_, settings_.memory_limit) {
  if (folder_.empty()) fail("the run's folder has no name");
  if (context_.fs->is_file(folder_)) fail("{}: not a run directory, but a file", folder_);
  refuse_unexpanded_home(folder_, *context_.fs);
}

Run::~Run() = default;

void Run::join_ranks(const Ranks& ranks) {
  if (ranks.rank < 0 || ranks.rank >= ranks.size) fail("there is no rank {} in a world of {}", ranks.rank, ranks.size);
  wait();
  const std::string meeting_place = join_path(folder_, ".tensorkeep-ranks");
  team_ = Team(ranks, context_.fs, join_path(meeting_place, "loop"));
  // Saves go on in the background, where a collective could cross one of training's.
  saving_team_ = ranks.size == 1 ? nullptr
                                 : std::make_shared<Team>(Ranks{ranks.rank, ranks.size, ranks.timeout}, context_.fs,
                                                          join_path(meeting_place, "save"));
}

std::vector<bool> Run::any(const std::vector<bool>& flags) {
  std::string own;
  for (const bool flag : flags) own += flag ? '1' : '0';
  const Value agreed = team_.agree([&] { return Value(own); },
                                   [&](const std::vector<Value>& all) {
                                     for (const Value& theirs : all) {
                                       for (std::size_t i = 0; i < own.size(); ++i)
                                         own[i] = std::max(own[i], theirs.str().at(i));
                                     }
                                     return Value(own);
                                   },
                                   context_);
  std::vector<bool> result;
  for (const char flag : agreed.str()) result.push_back(flag == '1');
  return result;
}

void Run::abandon_save(const std::string& reason) {
  if (!saving_team_) return;
  saver_.submit({}, [team = saving_team_, reason](const Checkpoint&, const Observer& observer) {
    try {
      team->agree([&]() -> Value { throw Error(reason); }, {}, observer);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank has been told already.
    }
  });
}

void Run::save(std::int64_t step, const Checkpoint& state, const Metrics& metrics) {
  if (step < 0) fail("a step must not be negative, but it is {}", step);
  check_names(metrics);
  std::vector<std::string> left_out;
  plain_tree(state.tree, left_out);
  if (!left_out.empty())
    fail(
        "a run holds tensors and plain values, but not the objects at {}\n  hint: give them a state_dict method, or "
        "leave them out",
        some_of(left_out));
  saver_.submit(
      state, [writer = writer_, team = saving_team_, step, metrics](const Checkpoint& copy, const Observer& observer) {
        Checkpoint with_roles = copy;
        assign_roles(with_roles);
        if (team) {
          writer->save(*team, step, with_roles, metrics, observer);
        } else {
          writer->save(step, with_roles, metrics, observer);
        }
      });
}

Listing Run::list(Detail detail, bool with_notes) {
  wait();
  Listing listing = list_run(*context_.fs, folder_, settings_.reading, detail);
  for (const std::string& note : with_notes ? listing.notes : std::vector<std::string>()) context_.note(note);
  return listing;
}

std::optional<Entry> Run::resume(const std::function<void(const Checkpoint&)>& load, double wait) {
  if (wait > 0) latest({.wait = wait, .pin = 0});
  Listing listing;
  team_.agree(
      [&] {
        listing = list(Detail::kCheckpoints);
        return Value(listing.entries.empty() ? "none" : listing.entries.back().name);
      },
      require_unanimity, context_);
  std::vector<std::string> failures;
  const auto try_alone = [&](Entry& entry, bool even_if_diverged) {
    if (!check(*context_.fs, entry)) throw DamagedError(entry.problem);
    if (!context_.fs->exists(entry.path) && listing.training.is_ours) damaged("{}: its folder is missing", entry.path);
    const Checkpoint checkpoint = open_save(survey(*context_.fs, entry), {}, Purpose::kLook, context_);
    if (!listing.training.is_ours) entry.finite = !has_nan(checkpoint, context_);
    if (!entry.finite && !even_if_diverged) {
      context_.note(text("passed over step {}: its weights hold NaN or infinity", entry.step));
      return false;
    }
    load(as_seen_by(checkpoint, team_.rank(), team_.size(), context_));
    return true;
  };
  const auto attempt = [&](Entry& entry, bool even_if_diverged) {
    try {
      return team_
          .agree([&] { return try_alone(entry, even_if_diverged) ? Value(entry.name) : Value(); }, require_unanimity,
                 context_)
          .truthy();
    } catch (const DamagedError& error) {
      entry.state = State::kIncomplete;
      failures.emplace_back(split(error.what(), '\n')[0]);
      context_.note(text("passed over step {}, which is damaged: {}", entry.step, failures.back()));
      return false;
    }
  };
  // A model may hold infinity on purpose, so when no checkpoint is finite, the newest is taken after all.
  for (const bool even_if_diverged : {false, true}) {
    for (auto entry = listing.entries.rbegin(); entry != listing.entries.rend(); ++entry) {
      const bool worth_trying = entry->usable() || (entry->state == State::kIncomplete && !even_if_diverged);
      if (worth_trying && attempt(*entry, even_if_diverged)) return *entry;
    }
  }
  if (!failures.empty())
    damaged("{}: every checkpoint is damaged, and training must not start afresh unawares\n  {}", folder_,
            join(failures, "\n  "));
  if (!listing.entries.empty() || (listing.training.is_ours && !listing.notes.empty()))
    damaged("{}: the run had checkpoints, but none can be found", folder_);
  return std::nullopt;
}

std::optional<std::int64_t> Run::restore(const std::vector<Destination>& destinations) {
  const auto entry =
      resume([&](const Checkpoint& checkpoint) { tensorkeep::restore(checkpoint, destinations, {}, context_); });
  return entry ? std::optional(entry->step) : std::nullopt;
}

Checkpoint Run::open_step(std::int64_t step) {
  const Entry entry = find_step(step);
  if (entry.state == State::kRemoved) fail<NotFoundError>("{}: step {} has been pruned", folder_, step);
  Checkpoint checkpoint = as_seen_by(open_save(survey(*context_.fs, entry), {}, Purpose::kLook, context_), team_.rank(),
                                     team_.size(), context_);
  checkpoint.step = step;
  return checkpoint;
}

Checkpoint Run::open_best(std::size_t count) {
  std::vector<Entry> entries = best(count).entries;
  if (entries.size() < std::max<std::size_t>(count, 1))
    fail<NotFoundError>("{}: there are {} scored checkpoints, not {}", folder_, entries.size(), count);
  const std::int64_t best_step = entries[0].step;
  std::ranges::sort(entries, {}, &Entry::step);
  std::vector<std::string> paths;
  paths.reserve(count);
  for (const Entry& entry : entries) paths.push_back(entry.path);
  Checkpoint checkpoint =
      as_seen_by(count == 1 ? open(paths[0], context_) : averaged(paths, {}, context_.without_notes()).checkpoint,
                 team_.rank(), team_.size(), context_);
  checkpoint.step = best_step;
  return checkpoint;
}

std::optional<Entry> Run::latest(const LatestOptions& options) {
  std::optional<Entry> found;
  std::vector<std::string> notes;
  Context collecting = context_;
  collecting.on_note = [&](const std::string& note) { notes.push_back(note); };
  poll(options.wait, context_, [&] {
    Listing listing = list(Detail::kCheckpoints, false);
    notes = listing.notes;
    Listing old_enough = options.older_than > 0 ? listing : Listing();
    std::erase_if(old_enough.entries,
                  [limit = now() - options.older_than](const Entry& entry) { return entry.time > limit; });
    std::vector<Entry> chosen = choose_last(old_enough, 1, collecting, Need::kResume);
    if (chosen.empty() && (options.older_than <= 0 || options.or_newest))
      chosen = choose_last(listing, 1, collecting, Need::kResume);
    if (chosen.empty()) return false;
    const double seconds = options.pin.value_or(options.wait > 0 && listing.training.is_ours ? kDefaultPinSeconds : 0);
    try {
      if (seconds > 0 && !pin_entry(chosen[0], random_token(), now() + seconds)) return false;
    } catch (const IoError& error) {
      if (options.pin || !is_read_only(error)) throw;
    }
    found = chosen[0];
    return true;
  });
  for (const std::string& note : notes) context_.note(note);
  return found;
}

Best Run::best(std::size_t count, const Criterion& criterion) {
  Listing listing = list(Detail::kScores);
  if (listing.entries.empty()) fail<NotFoundError>("{}: no checkpoints", folder_);
  const Criterion& own = settings_.retention.criterion;
  const bool same_metric = criterion.metric.empty() || criterion.metric == own.metric;
  return choose_best(listing, count,
                     same_metric ? Criterion{own.metric, criterion.mode ? criterion.mode : own.mode} : criterion,
                     context_);
}

Listing Run::history() {
  Listing listing = list(Detail::kScores);
  for (Entry& entry : listing.entries) check(*context_.fs, entry);
  return listing;
}

Entry Run::find_step(std::int64_t step) {
  const Listing listing = list(Detail::kCheckpoints, false);
  const auto found = std::ranges::find_if(listing.entries.rbegin(), listing.entries.rend(), [&](const Entry& entry) {
    return entry.step == step && (entry.state != State::kRemoved || listing.training.is_ours) &&
           entry.state != State::kAbandoned;
  });
  if (found == listing.entries.rend())
    fail<NotFoundError>("{}: there is no checkpoint of step {}\n  hint: `tensorkeep history` lists them", folder_,
                        step);
  return *found;
}

void Run::score(std::int64_t step, const Metrics& metrics) { score(find_step(step), metrics); }

void Run::score(const Entry& entry, const Metrics& metrics) {
  check_names(metrics);
  Annotations annotations(*context_.fs, entry);
  annotations.ledger().score(annotations.key_of(entry), metrics);
}

std::optional<Metrics> Run::evaluate(const Entry& entry, const Evaluator& evaluator) {
  try {
    Metrics scores = evaluator(entry.path);
    score(entry, scores);
    return scores;
  } catch (const IoError&) {
    throw;
  } catch (const Error& error) {
    context_.note(error.what());
  }
  // Once a later step has a score, retention no longer waits for this one's.
  if (is_own_run(*context_.fs, folder_) && pin_entry(entry, kUser, now() + kDaySeconds))
    context_.note(text("step {} is pinned for a day, so that it can still be scored", entry.step));
  return std::nullopt;
}

bool Run::pin_entry(const Entry& entry, const std::string& holder, double until) {
  Annotations annotations(*context_.fs, entry);
  return annotations.ledger().pin(annotations.key_of(entry), holder, until);
}

void Run::pin(std::int64_t step, std::optional<double> seconds) {
  if (!pin_entry(find_step(step), kUser, now() + seconds.value_or(HUGE_VAL)))
    fail<NotFoundError>("{}: step {} has been pruned", folder_, step);
}

void Run::unpin(std::int64_t step) {
  const Entry entry = find_step(step);
  Annotations annotations(*context_.fs, entry);
  annotations.ledger().unpin(annotations.key_of(entry), "");
}

std::vector<Verdict> Run::prune(const Retention& rules, bool apply) {
  wait();
  return prune_run(folder_, rules, settings_.reading, apply, context_);
}

std::unique_ptr<Watcher> Run::watch(Backlog backlog, double lease_seconds) {
  return std::make_unique<Watcher>(folder_, WatchOptions{settings_.reading, backlog, lease_seconds}, context_);
}

}  // namespace tensorkeep
