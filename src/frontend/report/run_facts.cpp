#include "frontend/report/run_facts.h"

#include <algorithm>
#include <cerrno>
#include <set>

#include "conventions/save_names.h"
#include "io/paths.h"
#include "runs/list.h"
#include "store/recovery.h"
#include "tasks/history.h"
#include "tensorkeep/core/text.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

/// For a save that could not be read as it was listed. Returns false unless the trainer has just thinned it out.
bool settle_if_pruned(FileSystem& fs, const Entry& listed, Entry& entry) {
  if (!was_pruned_meanwhile(fs, listed)) return false;
  entry = listed;
  entry.resumable = false;
  if (!fs.exists(entry.path) || was_pruned_meanwhile(fs, entry)) entry.state = State::kRemoved;
  return true;
}

/// The page is worth having even if some saves are another user's.
Examination examine_if_allowed(const Entry& entry, const Context& context) {
  try {
    return examine(entry, context);
  } catch (const IoError& error) {
    if (error.code() != EACCES && error.code() != EPERM) throw;
    return {.unreadable = {error.what()}};
  }
}

/// Those that matter most come first: the best, and then all from the newest back.
std::vector<std::size_t> order_of_reading(const RunFacts& facts, const Criterion& criterion) {
  std::vector<std::size_t> order;
  try {
    order = resolve(facts.listing, criterion).order(facts.listing.entries);
  } catch (const Error&) {
    order.clear();
  }
  std::erase_if(order, [&](std::size_t i) { return facts.listing.entries[i].state != State::kComplete; });
  order.resize(std::min(order.size(), kSavesAveraged));
  const std::set<std::size_t> best(order.begin(), order.end());
  for (std::size_t i = facts.listing.entries.size(); i-- > 0;) {
    if (!best.contains(i)) order.push_back(i);
  }
  return order;
}

}  // namespace

std::size_t RunFacts::count(Standing standing) const {
  return std::ranges::count(saves, standing, &SaveFacts::standing);
}

std::size_t RunFacts::count_whole() const {
  return count(Standing::kBest) + count(Standing::kKept) + count(Standing::kDiverged);
}

RunReader::RunReader(std::string path, ReportOptions options, Context context)
    : path_(std::move(path)), options_(std::move(options)), context_(std::move(context)) {}

RunFacts RunReader::look(const Effort& effort) {
  FileSystem& fs = *context_.fs;
  RunFacts facts{.path = path_, .listing = list_run(fs, path_, options_.run, Detail::kScores)};
  look_at_files(facts);
  Listing by_headers = facts.listing;
  if (effort.reads_tensors) read_tensors(facts, effort.deadline);
  find_best(facts);

  for (std::size_t i = 0; i < facts.listing.entries.size(); ++i) {
    const Entry& entry = facts.listing.entries[i];
    SaveFacts& save = facts.saves.emplace_back(SaveFacts{.standing = standing_of(facts, i)});
    if (const auto known = known_.find(entry.name); known != known_.end() && !entry.is_only_recorded()) {
      save.bytes = known->second.bytes;
      save.state_bytes = known->second.state_bytes.value_or(0);
    }
  }
  find_rules(facts);
  facts.curves = curves_of_run(fs, path_, facts.listing, options_.run, effort.most_points);
  for (const Curve& curve : facts.curves.curves)
    facts.divergences.push_back(find_divergence(curve, facts.ranking && facts.ranking->metric == curve.metric));
  facts.average = choose_average(facts, std::move(by_headers), context_);
  facts.memory = read_memory(fs, path_);
  if (effort.reads_tensors) facts.movement = movement_.look(facts.listing, effort.deadline, context_);
  return facts;
}

void RunReader::find_rules(RunFacts& facts) const {
  facts.rules = options_.retention;
  // Left to themselves, the rules would keep the best by every metric.
  facts.rules.criterion =
      facts.ranking ? Criterion{facts.ranking->metric, options_.criterion.mode} : options_.criterion;
  if (!facts.listing.training.is_ours) return;
  const Metrics given = options_.retention.rules();
  const Metrics& writers = facts.listing.rules;
  facts.rules_are_the_writers = given.empty() || given == writers;
  // The writer ranks by the run's own metric, whichever the report is asked for.
  if (facts.rules_are_the_writers && !writers.empty()) facts.rules = Retention::from_rules(writers);
}

void RunReader::look_at_files(RunFacts& facts) {
  std::map<std::string, Known> still_known;
  DiskUsage usage;
  for (Entry& entry : facts.listing.entries) {
    if (entry.is_only_recorded()) continue;
    Known now_there;
    for (const FileInfo& file : files_of(*context_.fs, entry)) {
      now_there.bytes += file.size;
      now_there.modified = std::max(now_there.modified, file.modified);
      usage.add(file);
    }
    Known& before = known_[entry.name];
    const bool is_unchanged = before.bytes == now_there.bytes && before.modified == now_there.modified;
    Known& known = still_known[entry.name] = std::move(is_unchanged ? before : now_there);
    look_at_headers(facts.listing, entry, known);
  }
  for (const std::string& name : facts.listing.other_models) {
    for (const FileInfo& file : files_of(*context_.fs, {.path = join_path(facts.listing.folder, name)}))
      usage.add(file);
  }
  known_ = std::move(still_known);
  facts.bytes = usage.bytes;
}

void RunReader::look_at_headers(const Listing& listing, Entry& entry, Known& known) {
  FileSystem& fs = *context_.fs;
  const Entry listed = entry;
  if (known.examination && entry.state == State::kUnchecked) entry.state = State::kComplete;
  try {
    if (!check_entry(fs, listing, entry) && listed.usable()) settle_if_pruned(fs, listed, entry);
    if (entry.state != State::kComplete || known.state_bytes) return;
    std::uint64_t state_bytes = 0;
    for (const SaveFile& file : survey(fs, entry).files) {
      if (file.kind == FileKind::kState) state_bytes += file.size;
    }
    known.state_bytes = state_bytes;
  } catch (const Error&) {
    if (!settle_if_pruned(fs, listed, entry)) throw;
  }
}

void RunReader::read_tensors(RunFacts& facts, double deadline) {
  FileSystem& fs = *context_.fs;
  for (const std::size_t i : order_of_reading(facts, options_.criterion)) {
    Entry& entry = facts.listing.entries[i];
    if (entry.state != State::kComplete) continue;
    std::optional<Examination>& found = known_[entry.name].examination;
    if (!found && now() > deadline) {
      ++facts.unread;
      continue;
    }
    if (!found) {
      Examination fresh = examine_if_allowed(entry, context_);
      const bool is_in_doubt = !fresh.damage.empty() || !fresh.unreadable.empty();
      if (is_in_doubt && settle_if_pruned(fs, Entry(entry), entry)) continue;
      if (!fresh.damage.empty() && facts.listing.training.is_ours) report_damage(fs, entry.path);
      found = std::move(fresh);
    }
    mark_findings(entry, *found);
  }
}

void RunReader::find_best(RunFacts& facts) const {
  Listing& listing = facts.listing;
  Context noting = context_;
  noting.on_note = [&](const std::string& note) { facts.about_best.push_back(note); };
  try {
    const Best best = choose_best(listing, 1, options_.criterion, noting);
    if (best.entries.empty()) fail<NotFoundError>("no complete checkpoint has a number for {}", best.ranking.metric);
    facts.best = listing.find(best.entries[0].name) - listing.entries.data();
    if (best.ranking.score(best.entries[0])) facts.ranking = best.ranking;
  } catch (const IoError&) {
    throw;
  } catch (const Error& error) {
    facts.about_best.emplace_back(error.what());
  }
}

Standing RunReader::standing_of(const RunFacts& facts, std::size_t index) const {
  // A large save on a slow disk may pause for this long between two writes.
  constexpr double kSecondsOfWriting = 120;
  const std::vector<Entry>& entries = facts.listing.entries;
  const Entry& entry = entries[index];
  if (index == facts.best) return Standing::kBest;
  if (entry.state == State::kRemoved) return Standing::kPruned;
  if (entry.state == State::kComplete) return entry.finite ? Standing::kKept : Standing::kDiverged;
  if (entry.state != State::kIncomplete) return Standing::kOther;
  // One of our steps is listed only once it is whole; so is a save whose trainer has marked it as finished.
  if (facts.listing.training.is_ours ||
      (!entry.unfinished && !entry.marker.empty() && !contains(entry.problem, entry.marker)))
    return Standing::kDamaged;
  const auto own = known_.find(entry.name);
  const double modified = own == known_.end() || own->second.modified == 0 ? entry.time : own->second.modified;
  const bool is_overtaken = std::ranges::any_of(entries, [&](const Entry& other) {
    return other.state == State::kComplete && other.step > entry.step && !is_alias(entry.name);
  });
  if (!is_overtaken && now() - modified < kSecondsOfWriting) return Standing::kBeingWritten;
  return entry.unfinished ? Standing::kOther : Standing::kDamaged;
}

}  // namespace tensorkeep
