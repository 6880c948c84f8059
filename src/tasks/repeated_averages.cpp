// Averages that are written again and again: for an evaluator to judge, or as a run goes on.

#include <cmath>
#include <set>

#include "conventions/metrics.h"
#include "io/paths.h"
#include "io/scratch_folder.h"
#include "runs/list.h"
#include "tasks/average_inputs.h"
#include "tasks/output_format.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/runs/watcher.h"
#include "trainers/check.h"

namespace tensorkeep {
namespace {

/// The evaluator's score that says whether an average is better.
Ranking judge_by(const Metrics& scores, const Ranking& run_ranking) {
  const Listing listing{.folder = "the evaluator's output", .entries = {{.metrics = scores}}};
  const bool same = scores.size() > 1 || scores.contains(run_ranking.metric) || !mode_from_name(scores.begin()->first);
  return resolve(listing,
                 same ? Criterion{scores.size() > 1 ? run_ranking.metric : "", run_ranking.mode} : Criterion());
}

}  // namespace

Average greedy_average(const std::string& run, const std::string& output, const Evaluator& evaluator,
                       const AverageOptions& options, const SaveOptions& save_options, const Context& context) {
  return greedy_average_of_runs({run}, output, evaluator, options, save_options, context);
}

Average greedy_average_of_runs(const std::vector<std::string>& runs, const std::string& output,
                               const Evaluator& evaluator, const AverageOptions& options,
                               const SaveOptions& save_options, const Context& context) {
  if ((!options.best && !options.best_of_each) || options.ema || !options.weights.empty())
    fail("--greedy goes with --best N or --best-of-each N, and with neither --weights nor --ema");
  if (!save_options.shard.empty()) fail("give either --greedy or --shard");
  if (!save_options.force && (context.fs->is_file(output) || context.fs->is_file(output + ".index"))) {
    fail("{}: exists already\n  hint: choose another name, or replace it with --force", output);
  }
  // The inputs are read again and again, for as long as the evaluator takes.
  LiveReading reading(context.fs, LiveReading::Pin::kAtOnce);
  const Choice all = reading.until_not_overtaken([&] { return choose_inputs(runs, options, reading, context); });
  const Ranking run_ranking = all.ranking.value_or(Ranking());
  std::vector<std::size_t> order(all.inputs.size());
  for (std::size_t i = 0; i < order.size(); ++i) order[i] = order.size() - 1 - i;
  std::ranges::stable_sort(order, [&](std::size_t a, std::size_t b) {
    return run_ranking.better(all.inputs[a].score.value_or(0), all.inputs[b].score.value_or(0));
  });

  const Context quiet = context.without_notes();
  std::set<std::size_t> kept;
  const auto kept_choice = [&] {
    Choice choice{.ranking = all.ranking, .from_run = true, .is_one_training = all.is_one_training};
    for (const std::size_t i : kept) {
      choice.inputs.push_back(all.inputs[i]);
      choice.saves.push_back(all.saves[i]);
    }
    return choice;
  };
  std::optional<double> best;
  for (const std::size_t candidate : order) {
    kept.insert(candidate);
    const ScratchFolder scratch(*context.fs, output);
    const std::string trial = scratch.path_of(base_name(output)) + (names_a_folder(output, *context.fs) ? "/" : "");
    const std::string written = write_average(kept_choice(), trial, options, save_options, quiet).output;
    const Metrics scores = evaluator(context.fs->is_directory(trial) ? trial : written);
    if (scores.empty()) fail("the evaluator gave no score");
    const Ranking ranking = judge_by(scores, run_ranking);
    const double score = scores.at(ranking.metric);
    if (!best && std::isnan(score))
      fail("the evaluator gives the best checkpoint, {}, a score of NaN", all.inputs[candidate].path);
    const bool improves = !best || ranking.better(score, *best);
    context.note(
        text("with {}: {} {:g}, {}",
             printable(all.is_one_training ? base_name(all.inputs[candidate].path) : all.inputs[candidate].path),
             printable(ranking.metric), score, improves ? "kept" : "not kept"));
    if (improves) {
      best = score;
    } else {
      kept.erase(candidate);
    }
  }
  return write_average(kept_choice(), output, options, save_options, context);
}

void follow_average(const std::string& run, const std::string& output, const AverageOptions& options,
                    SaveOptions save_options, double timeout, const std::function<void(const Average&)>& on_written,
                    const Context& context) {
  if (options.best || options.best_of_each || (!options.last && !options.ema))
    fail("--follow goes with --last N or --ema FACTOR");
  if (options.running_mean) fail("give either --follow or --all-batches");
  if (!save_options.shard.empty()) fail("give either --follow or --shard");
  const Context quiet = context.without_notes();
  Watcher watcher(run, {.run = options.run, .backlog = Backlog::kNewest, .lease_seconds = 0}, context);
  std::string previous;
  while (watcher.next(timeout)) {
    Listing listing = list_run(*context.fs, run, options.run, Detail::kCheckpoints);
    const std::vector<Entry> window = choose_last(listing, options.last.value_or(SIZE_MAX), quiet);
    if (window.empty() || window.back().name == previous) continue;
    if (window.size() < options.last.value_or(1)) {
      context.note(text("waiting: the run has {} of {} checkpoints", window.size(), *options.last));
      continue;
    }
    Choice choice{.from_run = true, .is_one_training = true};
    try {
      for (const Entry& entry : window) choice.add(entry, std::nullopt, *context.fs);
      on_written(write_average(choice, replace_all(output, "{step}", std::to_string(window.back().step)), options,
                               save_options, previous.empty() ? context : quiet));
    } catch (const Error&) {
      // The trainer pruned one meanwhile, so a newer window is on its way.
      if (std::ranges::none_of(window, [&](const Entry& entry) { return was_pruned_meanwhile(*context.fs, entry); }))
        throw;
      continue;
    }
    previous = window.back().name;
    save_options.force = save_options.force || !contains(output, "{step}");
  }
}

}  // namespace tensorkeep
