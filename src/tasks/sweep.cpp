#include "tensorkeep/tasks/sweep.h"

#include <cerrno>
#include <cmath>
#include <set>

#include "conventions/metrics.h"
#include "io/paths.h"
#include "runs/list.h"
#include "tasks/locate.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

Context speaking_of(const Listing& run, Context context) {
  if (!context.on_note) return context;
  context.on_note = [folder = run.folder, tell = context.on_note](const std::string& note) {
    tell(contains(note, folder) ? note : text("{}: {}", folder, note));
  };
  return context;
}

bool has_held_out_score(const Listing& run) { return std::ranges::any_of(quality_metrics(run), is_held_out); }

/// Not so a run that has died before its first evaluation, though it has logged its training.
bool has_score_for(const Listing& run, const Criterion& criterion, bool others_have_validation) {
  if (!criterion.metric.empty()) return has_metric(run, criterion.metric);
  return others_have_validation ? has_held_out_score(run) : !quality_metrics(run).empty();
}

}  // namespace

std::vector<std::string> runs_in(const std::vector<std::string>& paths, const RunOptions& options,
                                 const Context& context) {
  FileSystem& fs = *context.fs;
  std::vector<std::string> runs;
  std::set<std::string> seen;
  for (const std::string& path : paths) {
    std::vector<std::string> inside = runs_of_sweep(fs, path, options);
    for (std::string& name : inside) name = join_path(path, name);
    if (inside.empty()) inside = {path};
    for (const std::string& run : inside) {
      const std::string identity = paths.size() > 1 ? fs.stat(run).value_or(FileInfo()).identity : "";
      if (seen.insert(identity.empty() ? without_suffix(run, "/") : identity).second) runs.push_back(run);
    }
  }
  return runs;
}

Sweep::Sweep(const std::vector<std::string>& runs, const RunOptions& options, Context context)
    : context_(std::move(context)) {
  for (const std::string& run : runs) {
    if (!context_.fs->exists(run)) throw IoError(text("{}: there is no such folder", run), ENOENT);
    Listing listing =
        context_.fs->is_directory(run) ? list_run(*context_.fs, run, options, Detail::kScores) : Listing();
    for (const std::string& note : listing.notes) speaking_of(listing, context_).note(note);
    if (listing.entries.empty()) {
      context_.note(text("passed over {}, which is no run with checkpoints", run));
    } else {
      runs_.push_back(std::move(listing));
    }
  }
  if (runs_.empty()) fail<NotFoundError>("{}: no checkpoints", some_of(runs));
}

const std::vector<Listing>& Sweep::history() {
  for (Listing& run : runs_) {
    for (Entry& entry : run.entries) check_entry(*context_.fs, run, entry);
  }
  return runs_;
}

std::vector<std::optional<Ranking>> Sweep::rankings(const Criterion& criterion) const {
  std::vector<std::optional<Ranking>> all(runs_.size());
  const Listing* first_run = nullptr;
  Ranking first;
  const bool has_validation = std::ranges::any_of(runs_, has_held_out_score);
  for (std::size_t i = 0; i < runs_.size(); ++i) {
    if (!has_score_for(runs_[i], criterion, has_validation)) continue;
    const Ranking own = resolve(runs_[i], criterion);
    if (!first_run) {
      first_run = &runs_[i];
      first = own;
    }
    if (essence_of_metric(own.metric) != essence_of_metric(first.metric) || own.mode != first.mode) {
      fail("{} is ranked by {} ({}), but {} by {} ({})\n  hint: give --metric, and --min or --max", first_run->folder,
           quote(first.metric), name_of(first.mode), runs_[i].folder, quote(own.metric), name_of(own.mode));
    }
    all[i] = own;
  }
  // That throws, and says why.
  if (!first_run) all[0] = resolve(runs_.front(), criterion);
  return all;
}

std::vector<Best> Sweep::best_of_each(std::size_t count, const Criterion& criterion) {
  const std::vector<std::optional<Ranking>> own = rankings(criterion);
  const Ranking common =
      std::ranges::find_if(own, [](const auto& one) { return one.has_value(); })->value_or(Ranking());
  std::vector<Best> all;
  for (std::size_t i = 0; i < runs_.size(); ++i) {
    Best& best = all.emplace_back(Best{common});
    if (const std::optional<Ranking>& ranking = own[i]) {
      best.entries =
          choose_best(runs_[i], count, {ranking->metric, ranking->mode}, speaking_of(runs_[i], context_)).entries;
      // Another trainer may spell the metric otherwise.
      for (Entry& entry : best.entries) entry.metrics[common.metric] = ranking->score(entry).value_or(NAN);
    }
    if (best.entries.empty())
      context_.note(text("passed over {}: no complete checkpoint has a {}", runs_[i].folder, printable(common.metric)));
  }
  return all;
}

Best Sweep::best(std::size_t count, const Criterion& criterion) {
  Best all;
  for (const Best& own : best_of_each(count, criterion)) {
    all.ranking = own.ranking;
    all.entries.insert(all.entries.end(), own.entries.begin(), own.entries.end());
  }
  std::ranges::stable_sort(all.entries, [&](const Entry& a, const Entry& b) {
    return all.ranking.better(all.ranking.score(a).value_or(0), all.ranking.score(b).value_or(0));
  });
  all.entries.resize(std::min(count, all.entries.size()));
  return all;
}

}  // namespace tensorkeep
