#include "tensorkeep/tasks/run.h"

#include <cmath>

#include "containers/tree_json.h"
#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "formats/plain_data.h"
#include "io/launcher.h"
#include "io/output.h"
#include "io/paths.h"
#include "runs/annotations.h"
#include "runs/list.h"
#include "runs/run_writer.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr double kDefaultPinSeconds = 600;
constexpr double kDaySeconds = 24 * 3600;
/// The holder of pins that a user sets, as against a reader's lease.
const char* const kUser = "user";

void check_names(const Metrics& metrics) {
  if (metrics.contains("")) fail("a metric needs a name");
}

/// On the saver's thread, so that the training does not wait for it.
StepPart prepare_for_writing(const Checkpoint& state, SideFiles files) {
  StepPart part{state};
  assign_roles(part.checkpoint);
  decide_facts(part.checkpoint);
  store_large_values_as_data(part.checkpoint);
  for (auto& [name, content] : files) part.side_files[name] = memory_source(std::move(content));
  return part;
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
  saver_.share_memory_among(ranks_on_this_machine(ranks.size));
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

void Run::save(std::int64_t step, const Checkpoint& state, const Metrics& metrics, SideFiles files) {
  if (step < 0) fail("a step must not be negative, but it is {}", step);
  check_names(metrics);
  for (const auto& file : files) check_side_file_name(file.first);
  std::vector<std::string> left_out;
  plain_tree(state.tree, left_out);
  if (!left_out.empty())
    fail(
        "a run holds tensors and plain values, but not the objects at {}\n  hint: give them a state_dict method, or "
        "leave them out",
        some_of(left_out));
  const auto side_files = std::make_shared<SideFiles>(std::move(files));
  saver_.submit(state, [writer = writer_, team = saving_team_, step, metrics, side_files](const Checkpoint& copy,
                                                                                          const Observer& observer) {
    StepPart part = prepare_for_writing(copy, std::move(*side_files));
    if (team) {
      writer->save(*team, step, std::move(part), metrics, observer);
    } else {
      writer->save(step, std::move(part), metrics, observer);
    }
  });
}

Listing Run::list(Detail detail, bool with_notes) {
  wait();
  Listing listing = list_run(*context_.fs, folder_, settings_.reading, detail);
  for (const std::string& note : with_notes ? listing.notes : std::vector<std::string>()) context_.note(note);
  return listing;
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
  // In a bucket, looking into every step would take several requests each.
  if (listing.training.is_ours && is_url(folder_)) return listing;
  for (Entry& entry : listing.entries) check_entry(*context_.fs, listing, entry);
  return listing;
}

Entry Run::find_step(std::int64_t step, Prefer prefer) {
  const Listing listing = list(Detail::kCheckpoints, false);
  for (const std::string& loss : listing.losses) context_.note(loss);
  const auto rank_of = [&](const Entry& entry) {
    const bool is_gone = entry.is_only_recorded() || entry.state == State::kMissing;
    if (entry.step != step || (is_gone && !listing.training.is_ours)) return 0;
    if (entry.state == State::kAbandoned) return 2;
    return is_gone && prefer == Prefer::kWhatOpens ? 1 : 3;
  };
  const auto found = std::ranges::max_element(listing.entries.rbegin(), listing.entries.rend(), {}, rank_of);
  if (found == listing.entries.rend() || rank_of(*found) == 0)
    fail<NotFoundError>("{}: there is no checkpoint of step {}\n  hint: `tensorkeep history` lists them", folder_,
                        step);
  return *found;
}

void Run::score(std::int64_t step, const Metrics& metrics) { score(find_step(step, Prefer::kCurrentLine), metrics); }

void Run::score(const Entry& entry, const Metrics& metrics) {
  check_names(metrics);
  Annotations annotations(*context_.fs, entry);
  annotations.ledger_to_append_to().score(annotations.key_of(entry), metrics);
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
  return annotations.ledger_to_append_to().pin(annotations.key_of(entry), holder, until);
}

void Run::pin(std::int64_t step, std::optional<double> seconds) {
  if (!pin_entry(find_step(step, Prefer::kWhatOpens), kUser, now() + seconds.value_or(HUGE_VAL)))
    fail<NotFoundError>("{}: step {} has been pruned", folder_, step);
}

void Run::unpin(std::int64_t step) {
  const Entry entry = find_step(step, Prefer::kWhatOpens);
  Annotations annotations(*context_.fs, entry);
  annotations.ledger_to_append_to().unpin(annotations.key_of(entry), "");
}

std::size_t Run::unpin_recovered() {
  Annotations annotations(*context_.fs, list(Detail::kCheckpoints, false).folder);
  return annotations.ledger_to_append_to().release_held().size();
}

Repair Run::repair(bool apply) { return repair_run(list(Detail::kCheckpoints, false).folder, apply, context_); }

std::vector<Verdict> Run::prune(const Retention& rules, bool apply) {
  wait();
  return prune_run(folder_, rules, settings_.reading, apply, context_);
}

std::unique_ptr<Watcher> Run::watch(Backlog backlog, double lease_seconds, const std::string& metric) {
  WatchOptions options{settings_.reading, backlog, lease_seconds};
  if (!metric.empty()) options.metrics = {metric};
  options.metric_of_run = settings_.retention.criterion.metric;
  return std::make_unique<Watcher>(folder_, options, context_);
}

}  // namespace tensorkeep
